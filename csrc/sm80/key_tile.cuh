// dK and dV for one tile of keys, which stays in shared memory while query rows go by, 64 a step.
// Both backward kernels are built on it.
//
// Thread roles. A team is four warps and 64 keys; a block has one team or two. Each step has two
// parts, and a team divides them differently:
//   scores   warp w has row piece w against the team's keys: S, dP, then P and dS to shared memory.
//   sums     warps 0 and 1 each have half the columns of dV += P^T dO, and warps 2 and 3 of
//            dK += dS^T Q. All four do the same work whatever the mask and the document's length,
//            and at head size 128 every fragment feeds eight mma.
//
// Shared memory, at head size 128 and 64:
//                         one team     two teams
//   k, v       keys each  32   16      64   32    dK and dV leave through them
//   q, d_out   64 each    32   16      32   16
//   scores     64 a team  16   16      32   32    P in columns 0 to 63, dS in 64 to 127
//                     KB  80   48     128   80
//
// Barriers, two a step. Q and dO have one buffer each. Between the parts, the registers of S and dP
// are free, so each warp moves its columns of dO or Q there, and the next rows load under the sums.
//   1. Q and dO have landed, and nobody reads P or dS any more.    Scores. Take the columns.
//   2. P and dS are written, and nobody reads Q or dO any more.    Request the next rows. Sums.
#pragma once

#include "sm80/step.cuh"

namespace packattn::sm80 {

// P and dS side by side, from these column pieces on.
using ScoreTile = Tile<2 * kStep>;
constexpr int kWeights = 0, kDScores = kStepPieces;

template <Element kElement, int kDim, int kTeams>
class KeyTile {
 public:
  static constexpr int kWarps = kStepPieces * kTeams, kKeys = kStep * kTeams;
  static constexpr int kSharedBytes =
      2 * (kKeys + kStep) * Tile<kDim>::kRowBytes + kKeys * ScoreTile::kRowBytes;
  static_assert(kSharedBytes ==
                1024 * (kDim == 128 ? (kTeams == 1 ? 80 : 128) : (kTeams == 1 ? 48 : 80)));
  using Map = PieceMap<kKeys / kPiece>;

 protected:
  PACKATTN_DEVICE KeyTile(const Backward& problem, const SlotRows<kDim>& rows, int first_key)
      : problem_(problem), rows_(rows), mask_(problem, rows.slot.length), first_key_(first_key) {}

  // Starts the first copies, and returns the rows that see any of the keys.
  PACKATTN_DEVICE Range start() const {
    const int first = first_key_ + warp_ * kPiece, end = rows_.slot.length;
    load_piece<kDim>(k_.from_row_piece(warp_), rows_.keys(problem_.k), first, end);
    load_piece<kDim>(v_.from_row_piece(warp_), rows_.keys(problem_.v), first, end);
    Range query_rows = rows_.of_tokens(mask_.queries_of_any(range_from(first_key_, kKeys)));
    query_rows.begin &= -kPiece;
    request_rows(query_rows);
    return query_rows;
  }

  // Requests the first step of `query_rows`, if there is one.
  PACKATTN_DEVICE void request_rows(Range query_rows) const {
    const int first = own_row(query_rows.begin), end = rows_.document().end;
    if (first < query_rows.end) {
      // One team at head size 64 is one of three blocks, with no register to spare for pointers.
      const SlotRows<kDim> rows = kTeams == 1 && kDim == 64 ? rows_.anew() : rows_;
      if (team() == 0) load_rows<kPiece, kDim>(own(q_), rows.queries(problem_.q), first, end);
      if (team() == kTeams - 1) {
        load_rows<kPiece, kDim>(own(d_out_), rows.queries(problem_.d_out), first, end);
      }
    }
    ptx::commit_copies();
  }

  PACKATTN_DEVICE Map map_of(int first_row) const {
    return Map::of(mask_, rows_, first_row, first_key_);
  }

  // S for the `kCount` key pieces that this warp's rows see.
  template <int kCount>
  PACKATTN_DEVICE void compute_scores(Piece (&scores)[kCount], Seen seen, int row) const {
    multiply_row<kElement, kDimPieces>(scores, left(own(q_)),
                                       right_transposed(of_team(k_).from_row_piece(seen.first)));
    if (!seen.masked) return;
    const RowMask row_mask(mask_, problem_.group, own_row(row));
    const int first_key = first_key_ + team() * kStep + seen.first * kPiece;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (seen.masked >> n & 1)
        row_mask.apply(scores[n], first_key + n * kPiece, hidden_score(problem_));
    }
  }

  // Turns S into the forward's P and hands it to the team, while the tensor cores add dP to
  // `d_weights`.
  template <int kCount>
  PACKATTN_DEVICE void compute_weights(Piece (&weights)[kCount], Piece (&d_weights)[kCount],
                                       Seen seen, PerRow lse_log2) const {
    multiply_row<kElement, kDimPieces>(d_weights, left(own(d_out_)),
                                       right_transposed(of_team(v_).from_row_piece(seen.first)));
#pragma unroll
    for (int n = 0; n < kCount; ++n) exponentiate(weights[n], problem_.scale_log2, lse_log2);
    publish(kWeights, seen, weights);
  }

  // Where this warp's rows start in one half of the score tile, `kWeights` or `kDScores`.
  PACKATTN_DEVICE auto own_scores(int half) const {
    return own(of_team(scores_)).from_column_piece(half).accumulator();
  }

  // Rounds the pieces that this warp's rows see into that half.
  template <int kCount>
  PACKATTN_DEVICE void publish(int half, Seen seen, const Piece (&pieces)[kCount]) const {
    const auto start = own_scores(half);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      stage(start.moved(seen.first + n), Index<0>{}, round_piece<kElement>(pieces[n]));
    }
  }

  static constexpr uint32_t kTeamPieces = PieceMap<kStepPieces>::kAll;

  PACKATTN_DEVICE uint32_t seen_by_team(Map map) const {
    return map.seen >> (team() * kStepPieces) & kTeamPieces;
  }

  // Everything from the end of the scores to the end of the sums, with barrier 2. `seen` is the
  // team's part of the map.
  PACKATTN_DEVICE void add_step(uint32_t seen, Range later_rows) {
    const auto source = right(own_columns(is_d_k() ? q_ : d_out_));
    ptx::Fragment columns[kStepPieces][kColumns];  // those of rows that see nothing go unused
    unroll<kStepPieces>(
        [&](auto m) { unroll<kColumns>([&](auto c) { columns[m][c] = source(m, c); }); });
    ptx::barrier(warp_);
    request_rows(later_rows);
    if (seen == kTeamPieces) return add_pieces(kTeamPieces, columns);
    add_pieces(seen, columns);
  }

  // Nobody may read K or V any more. Afterwards each warp may reuse its own rows of any tile.
  PACKATTN_DEVICE void store_sums() {
    const Tile<kDim> target = own_columns(of_team(is_d_k() ? k_ : v_));
    const int end = rows_.slot.length;
#pragma unroll
    for (int n = 0; n < kStepPieces; ++n) {
      if (first_key_ + team() * kStep + n * kPiece >= end) break;
      if (is_d_k()) scale_rows(sums_[n], {problem_.scale, problem_.scale});
      stage_row<kElement>(target.from_row_piece(n), sums_[n]);
    }
    ptx::barrier(warp_);
    const int first = first_key_ + warp_ * kPiece;
    if (first >= end) return;
    store_rows<kPiece, kDim>(rows_.keys(problem_.d_k), k_.from_row_piece(warp_), first, end);
    store_rows<kPiece, kDim>(rows_.keys(problem_.d_v), v_.from_row_piece(warp_), first, end);
    __syncwarp();
  }

  // The first of this warp's rows, in the step that starts at `row`.
  PACKATTN_DEVICE int own_row(int row) const { return row + member() * kPiece; }

  PACKATTN_DEVICE int team() const { return kTeams == 1 ? 0 : warp_ / kStepPieces; }
  PACKATTN_DEVICE int member() const { return kTeams == 1 ? warp_ : warp_ % kStepPieces; }

  template <int kWidth>
  PACKATTN_DEVICE Tile<kWidth> own(Tile<kWidth> tile) const {
    return tile.from_row_piece(member());
  }

  const Backward& problem_;
  const SlotRows<kDim> rows_;
  const Mask mask_;
  const int first_key_;
  int warp_ = ptx::warp();

  const Tile<kDim> k_{ptx::dynamic_shared_memory()};
  const Tile<kDim> v_ = k_.from_row(kKeys);
  const Tile<kDim> q_ = v_.from_row(kKeys);
  const Tile<kDim> d_out_ = q_.from_row(kStep);
  const ScoreTile scores_{d_out_.from_row(kStep).base};

 private:
  static constexpr int kDimPieces = kDim / kPiece, kColumns = kDimPieces / 2;

  PACKATTN_DEVICE bool is_d_k() const { return warp_ & 2; }

  template <int kWidth>
  PACKATTN_DEVICE Tile<kWidth> of_team(Tile<kWidth> tile) const {
    return tile.from_row(team() * kStep);
  }

  PACKATTN_DEVICE Tile<kDim> own_columns(Tile<kDim> tile) const {
    return tile.from_column_piece((warp_ & 1) * kColumns);
  }

  PACKATTN_DEVICE void add_pieces(uint32_t seen,
                                  const ptx::Fragment (&columns)[kStepPieces][kColumns]) {
    const auto scores =
        left_transposed(of_team(scores_).from_column_piece(is_d_k() ? kDScores : kWeights));
    unroll<kStepPieces>([&](auto m) {
      unroll<kStepPieces>([&](auto n) {
        if (!(seen & 1u << (8 * m + n))) return;
        const ptx::Fragment piece = scores(n, m);
#pragma unroll
        for (int c = 0; c < kColumns; ++c)
          multiply_piece<kElement>(sums_[n][c], piece, columns[m][c]);
      });
    });
  }

  Piece sums_[kStepPieces][kColumns] = {};
};

}  // namespace packattn::sm80
