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
      const auto map = this->map_of(row);
      const Seen seen = map.row(warp_);
      const int own_row = this->own_row(row);
      const bool local =
          is_local(mask_, rows_, range_from(own_row, kPiece), range_from(first_key_, kStep));
      const PerRow lse = load_lse(problem_, rows_, own_row);
      ChunkedRows<kDim> out;
      if (seen.count && !local)
        out.load(rows_.queries(problem_.out), own_row, rows_.document().end);

      ptx::wait_for_copies<0>();
      this->barrier();
      if (seen.is_plain() && !local) {
        score(Seen::plain(), false, this->own_row(row), lse, out);
      } else if (seen.count) {
        score(seen, local, this->own_row(row), lse, out);
      }
      this->add_step(map, {row + kStep, query_rows.end});
    }
    this->store_sums();
  }

 private:
  PACKATTN_DEVICE void score(Seen seen, bool local, int own_row, PerRow lse,
                             const ChunkedRows<kDim>& out) const {
    Piece weights[kStepPieces] = {}, d_weights[kStepPieces] = {};
    this->compute_weights(weights, seen, own_row, to_base_2(lse));
    PerRow delta{};
    if (!local) delta = out.template dot<kElement>(this->own(this->d_out_));
    delta = subtract_d_lse(delta, problem_, rows_, own_row);
    this->compute_d_weights(d_weights, seen);
    if (local) {
      WeightedMean mean;
      seen.for_each([&](int n) { mean.add(weights[n], d_weights[n]); });
      delta = delta + mean.finish();
    }

    ptx::Fragment rounded[kStepPieces] = {}, d_scores[kStepPieces] = {};
    seen.for_each([&](int n) {
      differentiate(d_weights[n], weights[n], delta);
      rounded[n] = round_piece<kElement>(weights[n]);
      d_scores[n] = round_piece<kElement>(d_weights[n]);
    });
    if (local) store_d_q(seen, own_row, d_scores);
    seen.for_each([&](int n) { this->publish(seen.first + n, rounded[n], d_scores[n]); });
  }

  // 64 columns at a time, because the sums of dK and dV hold half of the registers.
  PACKATTN_DEVICE void store_d_q(Seen seen, int own_row,
                                 const ptx::Fragment (&d_scores)[kStepPieces]) const {
    const ScoreTile staging = this->own(this->scores_);
#pragma unroll 1
    for (int column = 0; column < kDim / kPiece; column += 4) {
      const Tile<kDim> k = this->k_.from_row_piece(seen.first).from_column_piece(column);
      Piece d_q[4] = {};
      seen.for_each(
          [&](int n) { add_weighted_rows<kElement>(d_q, d_scores[n], k.from_row_piece(n)); });
      stage_scaled<kElement>(staging.from_column_piece(column), 0, d_q,
                             {problem_.scale, problem_.scale});
    }
    __syncwarp();
    store_rows<kPiece, kDim>(rows_.queries(problem_.d_q), staging, own_row, rows_.document().end);
    __syncwarp();
  }
};

}  // namespace packattn::sm80
