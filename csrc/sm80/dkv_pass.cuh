// A dK/dV work tile of the deterministic backward, for 64 keys. It also computes dQ of the local
// query rows, those that see no other keys.
//
// Thread roles, shared memory and barriers are those of dkv_mainloop.cuh, with one warpgroup. One
// warp has all the scores of a local row fragment. So it gets delta from them, without reading O,
// and multiplies dS by K at once: five GEMMs in all. It stages dQ in its rows of the score tile.
#pragma once

#include "common/score_mod.cuh"
#include "sm80/delta.cuh"
#include "sm80/dkv_mainloop.cuh"

namespace packattn::sm80 {

template <Element kElement, int kHeadDim, typename ScoreMod>
class DkvPass : DkvMainloop<kElement, kHeadDim, 1> {
  using Base = DkvMainloop<kElement, kHeadDim, 1>;
  using Base::params_, Base::rows_, Base::mask_, Base::warp_;

 public:
  PACKATTN_DEVICE DkvPass(const BackwardParams& params, const BackwardWorkspace& workspace,
                          const SegmentRows<kHeadDim>& rows, int first_key)
      : Base(params, workspace, rows, first_key) {}

  PACKATTN_DEVICE void run(Range q_tiles) {
    for (int row = this->prologue(q_tiles);; row -= kBlockM) {
      auto map = this->map_of(row);
      map.visible = ptx::uniform(map.visible);  // frees a register during the scores phase
      const VisibleFrags visible = map.row(warp_);
      const int own_row = this->own_row(row);
      const bool local = is_local(mask_, rows_, own_row);
      const PerRow lse = load_lse(params_, this->fresh_rows(), own_row);
      RegisterRows<kHeadDim> out;
      if (visible.count && !local && !has_stats()) {
        out.load(this->fresh_rows().queries(params_.out), own_row, rows_.document().end);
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
      this->accumulate_dkv(map.visible, row);
      if (this->is_last(row)) break;
    }
    this->epilogue();
  }

 private:
  PACKATTN_DEVICE bool has_stats() const {
    return !ScoreMod::kIsIdentity || this->workspace_.has_stats(rows_.segment.length);
  }

  template <int kCount>
  PACKATTN_DEVICE void compute_ds(ptx::Fragment (&ds)[kFragsN], VisibleFrags visible, bool local,
                                  int row, PerRow lse, const RegisterRows<kHeadDim>& out) const {
    AccFragment p[kCount] = {}, dp[kCount] = {};
    PerRow delta{};
    if (has_stats()) delta = load_delta(this->workspace_, this->fresh_rows(), this->own_row(row));
    this->compute_scores(p, visible);
    if constexpr (ScoreMod::kIsIdentity) {
      this->apply_mask(p, visible, row);
      if (!has_stats()) {
        if (!local) delta = out.template dot<kElement>(this->own(this->d_out_));
        delta = subtract_d_lse(delta, params_, this->fresh_rows(), this->own_row(row));
      }
      this->accumulate_dp(dp, visible);
    } else {  // There are no registers to keep the derivative in, so it goes into dP at once.
      fill_rows(dp, delta * -1.0f);
      delta = {};
      this->accumulate_dp(dp, visible);
#pragma unroll
      for (int n = 0; n < kCount; ++n) dp[n] *= ScoreMod::apply(params_, p[n]);
      this->apply_mask(p, visible, row);
    }
    this->compute_p(p, visible, to_base_2(lse));
    if (local && !has_stats()) delta = delta + delta_from_probabilities(p, dp);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      softmax_backward(dp[n], p[n], delta);
      ds[n] = round_fragment<kElement>(dp[n]);
    }
  }

  // dQ = dS K for local rows. It is staged 64 or 32 columns at a time, where dS is about to be
  // written.
  PACKATTN_DEVICE void store_d_q(const ptx::Fragment (&ds)[kFragsN], VisibleFrags visible,
                                 int row) const {
    constexpr int kColumns = kHeadDim % 64 ? 32 : 64, kFrags = kColumns / kFragSize;
    const ScoreTile staging = this->own(this->scores_).from_column_frag(kDsColumn);
    QueryRows target = this->fresh_rows().queries(params_.d_q);
#pragma unroll 1
    for (int column = 0; column < kHeadDim / kFragSize; column += kFrags) {
      const SwizzledTile<kHeadDim> k =
          this->k_.from_row_frag(visible.first).from_column_frag(column);
      AccFragment d_q[kFrags] = {};
#pragma unroll
      for (int n = 0; n < kFragsN; ++n) {
        if (n < visible.count) gemm_k16<kElement>(d_q, ds[n], k.from_row_frag(n));
      }
      write_scaled_fragments<kElement>(staging, d_q, {params_.scale, params_.scale});
      __syncwarp();
      store_rows<kFragSize, kColumns>(target, staging, this->own_row(row), rows_.document().end);
      __syncwarp();
      target.first += kColumns * kElementBytes;
    }
  }
};

}  // namespace packattn::sm80
