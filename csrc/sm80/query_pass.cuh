// The second pass of the backward: dQ for those rows of the block's 64 tokens that are not local.
// It computes S and dP again, which is the price of a fixed order of sums with no float32 copy of
// dQ.
//
// Thread roles. Four warps and 64 rows a step. Warp w holds row piece w of Q, dO and dQ in
// registers, and copies piece w of everything.
//
// Shared memory is that of the key pass, used anew:
//   two buffers of 2 x 64 rows   Q and dO of a step, then K and V of each of its key tiles, in turn
//   scores                       dQ leaves through it
//
// Barriers, one for each key tile and one more a step. Q and dO need none, since only the warp that
// copied a piece reads it.
//   1. K and V have landed, and the other buffer is free.   Request what comes next. dQ += dS K
//   2. Nobody reads the step's last K and V any more.       Request the next step's first. Store
//   dQ.
#pragma once

#include "sm80/delta.cuh"
#include "sm80/key_tile.cuh"

namespace packattn::sm80 {

template <Element kElement, int kDim>
class QueryPass {
 public:
  PACKATTN_DEVICE QueryPass(const Backward& problem, const SlotRows<kDim>& rows, Range tokens)
      : problem_(problem), rows_(rows), mask_(problem, rows.slot.length), tokens_(tokens) {}

  PACKATTN_DEVICE void run() {
    const Range query_rows = rows_.of_tokens(tokens_) & rows_.document();
    if (is_local(mask_, rows_, query_rows, tokens_)) return;
    request_rows(query_rows);
    Range keys = request_first_keys(query_rows);

    for (int row = query_rows.begin; row < query_rows.end; row += kStep) {
      const Range later_rows{row + kStep, query_rows.end};
      const int own_row = row + warp_ * kPiece;
      const bool active =
          own_row < query_rows.end && !is_local(mask_, rows_, range_from(own_row, kPiece), tokens_);
      RowPiece piece{};
      if (active) take_rows(piece, own_row);

      const Range plain_keys = mask_.keys_of_all(rows_.tokens(range_from(own_row, kPiece)));
      Piece d_q[kDimPieces] = {};
      for (int key = keys.begin; key < keys.end; key += kStep) {
        ptx::wait_for_copies<0>();
        __syncthreads();
        if (key + kStep < keys.end) {
          request_keys({key + kStep, keys.end});
        } else {
          request_rows(later_rows);
        }
        if (!active) continue;
        if (plain_keys.holds(range_from(key, kStep))) {
          add_keys<2>(d_q, piece, 0, [](Piece&) {});
          add_keys<2>(d_q, piece, 2, [](Piece&) {});
        } else {
          const Seen seen = PieceMap<kStepPieces>::of(mask_, rows_, row, key).row(warp_);
          add_edge(d_q, piece, seen, own_row, key);
        }
      }
      if (!later_rows.empty()) {
        __syncthreads();
        keys = request_first_keys(later_rows);
      }
      if (active) store(d_q, own_row);
    }
  }

 private:
  static constexpr int kDimPieces = kDim / kPiece;
  static constexpr uint32_t kBufferBytes = 2 * kStep * Tile<kDim>::kRowBytes;
  static_assert(2 * kBufferBytes + kStep * ScoreTile::kRowBytes ==
                KeyTile<kElement, kDim, 1>::kSharedBytes);

  struct RowPiece {
    ptx::Fragment q[kDimPieces], d_out[kDimPieces];
    PerRow lse_log2, delta;
  };

  // Each request goes to the other buffer, so the one before the latest is the one to read.
  PACKATTN_DEVICE Tile<kDim> next_buffer() {
    latest_ ^= kBufferBytes;
    return Tile<kDim>{shared_ + latest_}.from_row_piece(warp_);
  }

  PACKATTN_DEVICE Tile<kDim> ready_buffer() const { return {shared_ + (latest_ ^ kBufferBytes)}; }

  PACKATTN_DEVICE void request_rows(Range query_rows) {
    const Tile<kDim> buffer = next_buffer();
    const int first = query_rows.begin + warp_ * kPiece;
    load_piece<kDim>(buffer, rows_.queries(problem_.q), first, query_rows.end);
    load_piece<kDim>(buffer.from_row(kStep), rows_.queries(problem_.d_out), first, query_rows.end);
    ptx::commit_copies();
  }

  PACKATTN_DEVICE void request_keys(Range keys) {
    const Tile<kDim> buffer = next_buffer();
    const int first = keys.begin + warp_ * kPiece;
    load_piece<kDim>(buffer, rows_.keys(problem_.k), first, keys.end);
    load_piece<kDim>(buffer.from_row(kStep), rows_.keys(problem_.v), first, keys.end);
    ptx::commit_copies();
  }

  // Returns all the keys of the first step of `query_rows`.
  PACKATTN_DEVICE Range request_first_keys(Range query_rows) {
    Range keys = mask_.keys_of_any(rows_.tokens(range_from(query_rows.begin, kStep)));
    keys.begin &= -kPiece;
    request_keys(keys);
    return keys;
  }

  PACKATTN_DEVICE void take_rows(RowPiece& piece, int own_row) const {
    ChunkedRows<kDim> out;
    out.load(rows_.anew().queries(problem_.out), own_row, rows_.document().end);
    const PerRow lse = load_lse(problem_, rows_, own_row);
    ptx::wait_for_copies<1>();
    __syncwarp();
    const Tile<kDim> q = ready_buffer().from_row_piece(warp_), d_out = q.from_row(kStep);
    piece.delta = subtract_d_lse(out.template dot<kElement>(d_out), problem_, rows_, own_row);
    piece.lse_log2 = to_base_2(lse);
    const auto q_row = left(q), d_out_row = left(d_out);
    unroll<kDimPieces>([&](auto k) {
      piece.q[k] = q_row(Index<0>{}, k);
      piece.d_out[k] = d_out_row(Index<0>{}, k);
    });
  }

  // dQ += dS K for `kCount` key pieces, from piece `first` of the ready buffer on.
  template <int kCount, typename Hide>
  PACKATTN_DEVICE void add_keys(Piece (&d_q)[kDimPieces], const RowPiece& piece, int first,
                                Hide hide) const {
    const Tile<kDim> k = ready_buffer().from_row_piece(first), v = k.from_row(kStep);
    Piece weights[kCount] = {}, d_weights[kCount];
    fill_rows(d_weights, piece.delta * -1.0f);
    multiply_row<kElement, kDimPieces>(weights, left(piece.q), right_transposed(k));
    multiply_row<kElement, kDimPieces>(d_weights, left(piece.d_out), right_transposed(v));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      hide(weights[n]);
      exponentiate(weights[n], problem_.scale_log2, piece.lse_log2);
      differentiate(d_weights[n], weights[n]);
      add_weighted_rows<kElement>(d_q, round_piece<kElement>(d_weights[n]), k.from_row_piece(n));
    }
  }

  PACKATTN_DEVICE void add_edge(Piece (&d_q)[kDimPieces], const RowPiece& piece, Seen seen,
                                int own_row, int first_key) const {
    if (!seen.count) return;
    const RowMask row_mask(mask_, problem_.group, own_row);
#pragma unroll 1
    for (int n = seen.first; n < seen.first + seen.count; ++n) {
      add_keys<1>(d_q, piece, n, [&](Piece& weights) {
        if (!(seen.masked >> (n - seen.first) & 1)) return;
        row_mask.apply(weights, first_key + n * kPiece, hidden_score(problem_));
      });
    }
  }

  PACKATTN_DEVICE void store(Piece (&d_q)[kDimPieces], int own_row) const {
    const ScoreTile staging = ScoreTile{shared_ + 2 * kBufferBytes}.from_row_piece(warp_);
    stage_scaled<kElement>(staging, d_q, {problem_.scale, problem_.scale});
    __syncwarp();
    store_rows<kPiece, kDim>(rows_.anew().queries(problem_.d_q), staging, own_row,
                             rows_.document().end);
  }

  const Backward& problem_;
  const SlotRows<kDim> rows_;
  const Mask mask_;
  const Range tokens_;
  const int warp_ = ptx::warp();
  const uint32_t shared_ = ptx::dynamic_shared_memory();
  uint32_t latest_ = 0;
};

}  // namespace packattn::sm80
