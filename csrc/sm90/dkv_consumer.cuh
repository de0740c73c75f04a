// One consumer warpgroup's half of a dK/dV work tile. It holds dK and dV of 64 keys in registers.
//
// The scores are transposed, with a key in each row, so that P^T and dS^T are A operands straight
// from registers. For each Q tile:
//
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q
//
// If the step also computes dQ, each consumer writes its dS^T to shared memory, and one of them
// multiplies both by K. They take turns at that, and the other goes on to its next step at once.
// backward.cu has the barrier order.
#pragma once

#include "common/score_mod.cuh"
#include "sm90/backward_storage.cuh"
#include "sm90/backward_work.cuh"
#include "sm90/dq_accum.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/gemm.cuh"

namespace packattn::sm90 {

template <Element kElement, int kHeadDim, typename ScoreMod>
class DkvConsumer {
  using KvStage = typename BackwardStorage<kHeadDim>::KvStage;
  using QStage = typename BackwardStorage<kHeadDim>::QStage;

 public:
  PACKATTN_DEVICE DkvConsumer(const BackwardParams& params, const BackwardWorkspace& workspace,
                              const CUtensorMap& dq_accum, const BackwardWork& work, int consumer,
                              BackwardStorage<kHeadDim>& storage)
      : params_(params),
        workspace_(workspace),
        dq_accum_map_(dq_accum),
        work_(work),
        consumer_(consumer),
        storage_(storage),
        held_(storage.kv_pipeline) {}

  PACKATTN_DEVICE void run() {
    const int count = work_.active_consumers() << work_.uses_dq_accum;
#pragma unroll 1
    for (int i = 0; i < count; ++i) storage_.kv_pipeline.consumer_wait();

    work_.for_each_q_tile(
        [&](const TileCoords& queries) { step(queries, {storage_.q_pipeline.consumer_wait()}); });

    if (work_.uses_dq_accum && ptx::elect_one()) ptx::tma_wait_for_reads();
#pragma unroll 1
    for (int i = 0; i < count; ++i) held_.advance().release();

    const TileCoords keys{work_.keys(consumer_), work_.kv_head};
    const auto [d_k, d_v] = workspace_.target(params_, work_, keys.tokens.begin);
    if (!d_k) return;
    store_rows<kElement, kHeadDim>({d_k, params_.kv_heads, work_.offset}, keys, d_k_, scale());
    store_rows<kElement, kHeadDim>({d_v, params_.kv_heads, work_.offset}, keys, d_v_, {1, 1});
  }

 private:
  static constexpr int kHeadDimFrags = TmaTile<kHeadDim>::kPaddedFrags;

  // A consumer's part in a step's dQ.
  enum class DqRole { kNone, kShareDs, kComputeDq };

  PACKATTN_DEVICE PerRow scale() const { return {params_.scale, params_.scale}; }

  // The KV stages that the work tile holds: K and V of each consumer, then the dQ staging of each.
  PACKATTN_DEVICE KvStage held(int index) const { return {held_.ahead(index)}; }

  PACKATTN_DEVICE void step(const TileCoords& queries, QStage stage) {
    if (!work_.sees(queries.tokens, consumer_)) return stage.release();
    const bool both = work_.sees(queries.tokens, consumer_ ^ 1);
    DqRole role = DqRole::kNone;
    if (work_.uses_dq_accum || work_.is_local(queries.tokens)) {
      role = both && stage.index % 2 != consumer_ ? DqRole::kShareDs : DqRole::kComputeDq;
    }
    if (queries.is_narrow()) {
      accumulate_dkv<kNarrowFrags>(queries, stage, role);
    } else {
      accumulate_dkv<kTileFrags>(queries, stage, role);
    }
    if (role != DqRole::kComputeDq) return stage.release();

    AccFragment d_q[kHeadDimFrags] = {};
    compute_d_q(d_q, stage, both);
    stage.release();
    if (work_.uses_dq_accum) return add_to_dq_accum(d_q, queries);
    store_rows<kElement, kHeadDim>({params_.d_q, params_.heads, work_.offset}, queries, d_q,
                                   scale());
  }

  template <int kFrags>
  PACKATTN_DEVICE void accumulate_dkv(const TileCoords& queries, QStage stage, DqRole role) {
    constexpr int kFirstFrag = kTileFrags - kFrags;
    AccFragment p[kFrags] = {}, dp[kFrags] = {};
    gemm_begin();
    gemm_abt<kElement>(p, held(consumer_).k(), stage.q());
    ptx::wgmma_commit();
    gemm_abt<kElement>(dp, held(consumer_).v(), stage.d_out());
    ptx::wgmma_commit();

    const auto subtract_delta = [&](int n) {
      const AccFragment delta = stage.stats().of_columns(TileStats::kDelta, kFirstFrag + n);
#pragma unroll
      for (int e = 0; e < 8; ++e) dp[n].x[e] -= delta.x[e];
    };
    stage.wait_until_ready();
    gemm_wait<1>(p);
    if constexpr (!ScoreMod::kIsIdentity) {  // There are no registers to keep the derivative in.
      gemm_wait<0>(dp);
#pragma unroll
      for (int n = 0; n < kFrags; ++n) subtract_delta(n), dp[n] *= ScoreMod::apply(params_, p[n]);
    }
#pragma unroll
    for (int n = 0; n < kFrags; ++n) {
      const AccFragment lse = stage.stats().of_columns(TileStats::kLse, kFirstFrag + n);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        p[n].x[e] = ptx::exp2(fmaf(p[n].x[e], params_.scale_log2, -lse.x[e]));
      }
    }
    pin(p);
    apply_mask_to_queries(p, work_.mask, queries, work_.keys(consumer_), 0);

    gemm_wait<0>(dp);
    ptx::Fragment p_rounded[kFrags], ds[kFrags];
#pragma unroll
    for (int n = 0; n < kFrags; ++n) {
      if (ScoreMod::kIsIdentity) subtract_delta(n);
      dp[n] *= p[n];
      p_rounded[n] = round_fragment<kElement>(p[n]);
      ds[n] = round_fragment<kElement>(dp[n]);
    }

    gemm_begin(d_v_, p_rounded);
    gemm_ab<kElement>(d_v_, p_rounded, stage.d_out());
    ptx::wgmma_commit();
    if (role != DqRole::kNone) write_ds(ds, stage, role);
    gemm_begin(d_k_, ds);
    gemm_ab<kElement>(d_k_, ds, stage.q());
    ptx::wgmma_commit();
    gemm_wait<0>(d_v_, d_k_, p_rounded, ds);
  }

  // A narrow step leaves stale values in the first columns. They reach only unused rows of dQ.
  template <int kFrags>
  PACKATTN_DEVICE void write_ds(const ptx::Fragment (&ds)[kFrags], QStage stage,
                                DqRole role) const {
#pragma unroll
    for (int n = 0; n < kFrags; ++n) {
      ptx::stmatrix(stage.ds(consumer_).own_frag(kTileFrags - kFrags + n), ds[n]);
    }
    ptx::fence_async_proxy();
    if (role == DqRole::kShareDs) ptx::arrive_named(stage.ds_barrier(), kConsumerThreads);
  }

  // Consumer 0's dS is always added first, so the bits do not depend on which consumer computes dQ.
  PACKATTN_DEVICE void compute_d_q(AccFragment (&d_q)[kHeadDimFrags], QStage stage,
                                   bool both) const {
    ptx::sync_named(stage.ds_barrier(), both ? kConsumerThreads : kWarpgroupThreads);
    if (both) {
      gemm_begin();
      gemm_atb<kElement>(d_q, stage.ds(0), held(0).k(), false);
      gemm_atb<kElement>(d_q, stage.ds(1), held(1).k(), true);
      ptx::wgmma_commit();
      gemm_wait<0>(d_q);
    } else {
      gemm_begin();
      gemm_atb<kElement>(d_q, stage.ds(consumer_), held(consumer_).k(), false);
      ptx::wgmma_commit();
      gemm_wait<0>(d_q);
    }
  }

  // Each warp stages its 16 rows in a quarter of the consumer's stage, and issues its own TMA add.
  PACKATTN_DEVICE void add_to_dq_accum(const AccFragment (&d_q)[kHeadDimFrags],
                                       const TileCoords& queries) const {
    const uint32_t staging =
        held(work_.active_consumers() + consumer_).data() + warp_row() * kHeadDim * sizeof(float);
    if (ptx::elect_one()) ptx::tma_wait_for_reads();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kHeadDimFrags; ++i) {
      const float* x = d_q[i / 2].x + i % 2 * 4;
      ptx::store_shared_16(staging + vector_index(i / 2, i % 2) * 16,
                           {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]),
                            __float_as_uint(x[3])});
    }
    ptx::fence_async_proxy();
    __syncwarp();
    const int frag = first_accum_frag<kHeadDim>(workspace_, work_.offset, queries);
    if (ptx::elect_one()) ptx::tma_reduce_add(dq_accum_map_, 0, frag, staging);
    __syncwarp();
  }

  const BackwardParams& params_;
  const BackwardWorkspace& workspace_;
  const CUtensorMap& dq_accum_map_;
  const BackwardWork& work_;
  const int consumer_;
  BackwardStorage<kHeadDim>& storage_;
  typename BackwardStorage<kHeadDim>::KvPipeline held_;  // its position before the work tile

  AccFragment d_k_[kHeadDimFrags] = {}, d_v_[kHeadDimFrags] = {};
};

}  // namespace packattn::sm90
