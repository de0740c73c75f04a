// The first pass of the backward: dK and dV for the block's 64 keys, and dQ for the local rows.
//
// Roles, shared memory and barriers are those of key_tile.cuh, with one team. A local row piece has
// all its scores in one warp. So that warp gets delta from them, without reading O, and multiplies
// dS by K at once: five matmuls in all. Its dQ leaves through its own rows of the score tile.
#pragma once

#include "sm80/delta.cuh"
#include "sm80/key_tile.cuh"

namespace packattn::sm80 {

template <Element kElement, int kDim>
class KeyPass : KeyTile<kElement, kDim, 1> {
  using Base = KeyTile<kElement, kDim, 1>;
  using Base::problem_, Base::rows_, Base::mask_, Base::first_key_, Base::warp_;

 public:
  using Base::kSharedBytes;

  PACKATTN_DEVICE KeyPass(const Backward& problem, const SlotRows<kDim>& rows, int first_key)
      : Base(problem, rows, first_key) {}

  PACKATTN_DEVICE void run() {
    const Range query_rows = this->start();
    for (int row = query_rows.begin; row < query_rows.end; row += kStep) {
      auto map = this->map_of(row);
      map.seen = ptx::uniform(map.seen);  // or it holds a register all through the scores
      const Seen seen = map.row(warp_);
      const int own_row = this->own_row(row);
      const bool local =
          is_local(mask_, rows_, range_from(own_row, kPiece), range_from(first_key_, kStep));
      const PerRow lse = load_lse(problem_, rows_, own_row);
      ChunkedRows<kDim> out;
      if (seen.count && !local) {
        out.load(rows_.anew().queries(problem_.out), own_row, rows_.document().end);
      }

      ptx::wait_for_copies<0>();
      ptx::barrier(warp_);
      if (seen.count) {
        ptx::Fragment d_scores[kStepPieces] = {};
        with_count(seen.count, [&](auto count) {
          score<decltype(count)::value>(d_scores, seen, local, row, lse, out);
        });
        if (local) store_d_q(d_scores, seen, row);
        const auto start = this->own_scores(kDScores);
#pragma unroll
        for (int n = 0; n < kStepPieces; ++n) {
          if (n < seen.count) stage(start.moved(seen.first + n), Index<0>{}, d_scores[n]);
        }
      }
      this->add_step(map.seen, {row + kStep, query_rows.end});
    }
    this->store_sums();
  }

 private:
  template <int kCount>
  PACKATTN_DEVICE void score(ptx::Fragment (&d_scores)[kStepPieces], Seen seen, bool local, int row,
                             PerRow lse, const ChunkedRows<kDim>& out) const {
    Piece weights[kCount] = {}, d_weights[kCount] = {};
    this->compute_scores(weights, seen, row);
    PerRow delta{};
    if (!local) delta = out.template dot<kElement>(this->own(this->d_out_));
    delta = subtract_d_lse(delta, problem_, rows_, this->own_row(row));
    this->compute_weights(weights, d_weights, seen, to_base_2(lse));
    if (local) delta = delta + weighted_mean(weights, d_weights);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      differentiate(d_weights[n], weights[n], delta);
      d_scores[n] = round_piece<kElement>(d_weights[n]);
    }
  }

  // 64 columns at a time, through the place where dS is about to go.
  PACKATTN_DEVICE void store_d_q(const ptx::Fragment (&d_scores)[kStepPieces], Seen seen,
                                 int row) const {
    const ScoreTile staging = this->own(this->scores_).from_column_piece(kDScores);
    QueryRows target = rows_.anew().queries(problem_.d_q);
#pragma unroll 1
    for (int column = 0; column < kDim / kPiece; column += kStepPieces) {
      const Tile<kDim> k = this->k_.from_row_piece(seen.first).from_column_piece(column);
      Piece d_q[kStepPieces] = {};
#pragma unroll
      for (int n = 0; n < kStepPieces; ++n) {
        if (n < seen.count) add_weighted_rows<kElement>(d_q, d_scores[n], k.from_row_piece(n));
      }
      stage_scaled<kElement>(staging, d_q, {problem_.scale, problem_.scale});
      __syncwarp();
      store_rows<kPiece, kStep>(target, staging, this->own_row(row), rows_.document().end);
      __syncwarp();
      target.first += kStep * kElementBytes;
    }
  }
};

}  // namespace packattn::sm80
