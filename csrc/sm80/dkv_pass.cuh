// The first pass of the deterministic backward: dK and dV of the block's 64 keys. It also computes
// dQ of the local query rows, those that see no other keys.
//
// Thread roles, shared memory and barriers are those of dkv_mainloop.cuh, with one warpgroup. One
// warp has all the scores of a local row fragment. So it gets delta from them, without reading O,
// and multiplies dS by K at once: five GEMMs in all. It stages dQ in its rows of the score tile.
#pragma once

#include "sm80/delta.cuh"
#include "sm80/dkv_mainloop.cuh"

namespace packattn::sm80 {

template <Element kElement, int kHeadDim>
class DkvPass : DkvMainloop<kElement, kHeadDim, 1> {
  using Base = DkvMainloop<kElement, kHeadDim, 1>;
  using Base::params_, Base::rows_, Base::mask_, Base::first_key_, Base::warp_;

 public:
  using Base::kSharedBytes;

  PACKATTN_DEVICE DkvPass(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                          int first_key)
      : Base(params, rows, first_key) {}

  PACKATTN_DEVICE void run() {
    const Range query_rows = this->prologue();
    for (int row = query_rows.begin; row < query_rows.end; row += kBlockM) {
      auto map = this->map_of(row);
      map.visible = ptx::uniform(map.visible);  // frees a register during the scores phase
      const VisibleFrags visible = map.row(warp_);
      const int own_row = this->own_row(row);
      const bool local =
          is_local(mask_, rows_, range_from(own_row, kFragSize), range_from(first_key_, kBlockN));
      const PerRow lse = load_lse(params_, rows_, own_row);
      RegisterRows<kHeadDim> out;
      if (visible.count && !local) {
        out.load(rematerialize(rows_).queries(params_.out), own_row, rows_.document().end);
      }

      ptx::cp_async_wait<0>();
      ptx::barrier(warp_);
      if (visible.count) {
        ptx::Fragment ds[kFragsN] = {};
        with_count(visible.count, [&](auto count) {
          compute_ds<decltype(count)::value>(ds, visible, local, row, lse, out);
        });
        if (local) store_d_q(ds, visible, row);
        const auto cursor = this->own_scores(kDsColumn);
#pragma unroll
        for (int n = 0; n < kFragsN; ++n) {
          if (n < visible.count) write_fragment(cursor.moved(visible.first + n), Index<0>{}, ds[n]);
        }
      }
      this->accumulate_dkv(map.visible, {row + kBlockM, query_rows.end});
    }
    this->epilogue();
  }

 private:
  template <int kCount>
  PACKATTN_DEVICE void compute_ds(ptx::Fragment (&ds)[kFragsN], VisibleFrags visible, bool local,
                                  int row, PerRow lse, const RegisterRows<kHeadDim>& out) const {
    AccFragment p[kCount] = {}, dp[kCount] = {};
    this->compute_scores(p, visible, row);
    PerRow delta{};
    if (!local) delta = out.template dot<kElement>(this->own(this->d_out_));
    delta = subtract_d_lse(delta, params_, rows_, this->own_row(row));
    this->compute_p_and_dp(p, dp, visible, to_base_2(lse));
    if (local) delta = delta + delta_from_probabilities(p, dp);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      softmax_backward(dp[n], p[n], delta);
      ds[n] = round_fragment<kElement>(dp[n]);
    }
  }

  // dQ = dS K for local rows. It is staged 64 columns at a time, where dS is about to be written.
  PACKATTN_DEVICE void store_d_q(const ptx::Fragment (&ds)[kFragsN], VisibleFrags visible,
                                 int row) const {
    const ScoreTile staging = this->own(this->scores_).from_column_frag(kDsColumn);
    QueryRows target = rematerialize(rows_).queries(params_.d_q);
#pragma unroll 1
    for (int column = 0; column < kHeadDim / kFragSize; column += kFragsN) {
      const SwizzledTile<kHeadDim> k =
          this->k_.from_row_frag(visible.first).from_column_frag(column);
      AccFragment d_q[kFragsN] = {};
#pragma unroll
      for (int n = 0; n < kFragsN; ++n) {
        if (n < visible.count) gemm_k16<kElement>(d_q, ds[n], k.from_row_frag(n));
      }
      write_scaled_fragments<kElement>(staging, d_q, {params_.scale, params_.scale});
      __syncwarp();
      store_rows<kFragSize, kBlockN>(target, staging, this->own_row(row), rows_.document().end);
      __syncwarp();
      target.first += kBlockN * kElementBytes;
    }
  }
};

}  // namespace packattn::sm80
