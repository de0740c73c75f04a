// One consumer warpgroup's Q tile in a query work tile. It holds Q, dO and dQ of 64 rows in
// registers. For each KV tile:
//
//   S = Q K^T    dP = dO V^T    dQ += dS K
//
// The dK/dV work tiles compute S and dP too. Recomputing them is the price of a deterministic dQ
// with no float32 accumulator. backward.cu has the barrier order.
#pragma once

#include "common/score_mod.cuh"
#include "sm90/backward_storage.cuh"
#include "sm90/backward_work.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/gemm.cuh"

namespace packattn::sm90 {

template <Element kElement, int kHeadDim, typename ScoreMod>
class DqConsumer {
  using KvStage = typename BackwardStorage<kHeadDim>::KvStage;
  using QStage = typename BackwardStorage<kHeadDim>::QStage;

 public:
  PACKATTN_DEVICE DqConsumer(const BackwardParams& params, const BackwardWork& work,
                             const KvRange& kv_range, int consumer,
                             BackwardStorage<kHeadDim>& storage)
      : params_(params),
        work_(work),
        kv_range_(kv_range),
        consumer_(consumer),
        storage_(storage),
        queries_(work.q_tile(kv_range.tokens(consumer), work.index)) {}

  PACKATTN_DEVICE void run() {
    if (queries_.tokens.empty()) {
      storage_.q_pipeline.consumer_skip(1);
      return storage_.kv_pipeline.consumer_skip(kv_range_.num_tiles());
    }
    storage_.q_pipeline.consumer_skip(consumer_ == 1 && !kv_range_.first.empty());
    read_q({storage_.q_pipeline.consumer_wait()});
    storage_.q_pipeline.consumer_skip(consumer_ == 0 && !kv_range_.second.empty());

    const Range tiles = kv_range_.tiles_of(work_.mask, consumer_);
    storage_.kv_pipeline.consumer_skip(tiles.begin);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range keys = kv_range_.tile_keys(tile);
      const KvStage stage{storage_.kv_pipeline.consumer_wait()};
      if (TileCoords{keys}.is_narrow()) {
        accumulate_d_q<kNarrowFrags>(keys, stage);
      } else {
        accumulate_d_q<kTileFrags>(keys, stage);
      }
      stage.release();
    }
    storage_.kv_pipeline.consumer_skip(kv_range_.num_tiles() - tiles.end);
    store_rows<kElement, kHeadDim>({params_.d_q, params_.heads, work_.offset}, queries_, d_q_,
                                   {params_.scale, params_.scale});
  }

 private:
  static constexpr int kHeadDimFrags = kHeadDim / kFragSize;

  PACKATTN_DEVICE void read_q(QStage stage) {
    load_own_rows(q_, stage.q());
    load_own_rows(d_out_, stage.d_out());
    stage.wait_until_ready();
    lse_log2_ = stage.stats().of_rows(TileStats::kLse);
    delta_ = stage.stats().of_rows(TileStats::kDelta);
    ptx::fence_async_proxy();
    stage.release();
  }

  template <int kFrags>
  PACKATTN_DEVICE void accumulate_d_q(Range keys, KvStage stage) {
    AccFragment p[kFrags] = {}, dp[kFrags] = {};
    gemm_begin(q_, d_out_);
    gemm_abt<kElement>(p, q_, stage.k());
    ptx::wgmma_commit();
    gemm_abt<kElement>(dp, d_out_, stage.v());
    ptx::wgmma_commit();

    gemm_wait<1>(p);
#pragma unroll
    for (AccFragment& frag : p) {
      const AccFragment derivative = ScoreMod::apply(params_, frag);
      exponentiate(frag, params_.scale_log2, lse_log2_);
      frag *= derivative;
    }
    pin(p);
    apply_mask_to_keys(p, work_.mask, queries_, keys, 0);

    gemm_wait<0>(dp);
    ptx::Fragment ds[kFrags];
#pragma unroll
    for (int n = 0; n < kFrags; ++n) softmax_backward(dp[n], p[n], delta_);
    round_fragments<kElement>(ds, dp);

    gemm_begin(d_q_, ds);
    gemm_ab<kElement>(d_q_, ds, stage.k());
    ptx::wgmma_commit();
    gemm_wait<0>(d_q_, ds);
  }

  const BackwardParams& params_;
  const BackwardWork& work_;
  const KvRange& kv_range_;
  const int consumer_;
  BackwardStorage<kHeadDim>& storage_;
  const TileCoords queries_;

  ptx::Fragment q_[kHeadDimFrags], d_out_[kHeadDimFrags];
  PerRow lse_log2_, delta_;
  AccFragment d_q_[TmaTile<kHeadDim>::kPaddedFrags] = {};
};

}  // namespace packattn::sm90
