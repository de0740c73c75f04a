// The warp-specialised backward. backward_work.cuh says what a work tile computes. Blocks are
// independent of one another.
//
// Thread roles (warp_roles.cuh).
//   warp 0            the producer: runs the tile scheduler and issues the TMA loads
//   warps 1, 2        the delta warps: write the LSE and delta of each Q tile, one row per lane
//   warp 3            writes the gradients of padding
//   warpgroups 1, 2   the consumers: dkv_consumer.cuh or dq_consumer.cuh, as the work tile says
//
// Shared memory (backward_storage.cuh) is a KV pipeline and a Q pipeline, 224 KB together, and
// under 3 KB for the LSE, delta, the barriers and the work queue.
//
// Barriers, in the life of a Q stage. A KV stage has only the first and the last.
//   1. full    Q, dO and O have arrived.                   S and dP start. Delta is computed.
//   2. ready   The LSE and delta are written; O is free.   P and dS. dS may overwrite O.
//   3. ds      dS is written. Only if the step has dQ.     One consumer computes dQ = dS K.
//   4. empty   Both consumers have finished.               The producer loads the stage again.
// Where the preprocess kernel has written a document's stats, O is not loaded.

#include "common/delta.cuh"
#include "common/padding.cuh"
#include "common/small_kernels.cuh"
#include "sm90/dkv_consumer.cuh"
#include "sm90/dq_consumer.cuh"
#include "sm90/kernels.h"
#include "sm90/tma_load.cuh"

namespace packattn::sm90 {

struct BackwardMaps {
  CUtensorMap q, k, v, out, d_out, dq_accum;
};

namespace {

template <Element kElement, int kHeadDim, typename ScoreMod>
class BackwardBlock {
  using QStage = typename BackwardStorage<kHeadDim>::QStage;

 public:
  PACKATTN_DEVICE BackwardBlock(const BackwardMaps& maps, const BackwardParams& params,
                                const BackwardWorkspace& workspace, const PackGqa& gqa)
      : maps_(maps), params_(params), workspace_(workspace), gqa_(gqa) {}

  PACKATTN_DEVICE void produce(int warp, const Plan& plan) {
    if (warp == 0) {
      storage_.work_queue.fill(params_, plan, [&](const WorkTile& work_tile) { load(work_tile); });
    } else if (warp <= kDeltaWarps) {
      storage_.work_queue.for_each([&](const WorkTile& work_tile) { compute_stats(work_tile); });
    } else {
      storage_.work_queue.for_each([&](const WorkTile& work_tile) { pad(work_tile); });
    }
  }

  PACKATTN_DEVICE void consume(int consumer) {
    storage_.work_queue.for_each([&](const WorkTile& work_tile) {
      const BackwardWork work = work_of(work_tile);
      if (work.kind == kDkvWork) {
        DkvConsumer<kElement, kHeadDim, ScoreMod>(params_, workspace_, maps_.dq_accum, work,
                                                  consumer, storage_)
            .run();
      } else if (work.kind == kQueryWork) {
        const KvRange kv_range = work.kv_range();
        if (kv_range.keys.empty()) return;
        DqConsumer<kElement, kHeadDim, ScoreMod>(params_, work, kv_range, consumer, storage_).run();
      }
      consumer ^= work.kind != kPaddingWork;
    });
  }

 private:
  static constexpr bool kCanAccumulate = can_accumulate_dq(kHeadDim, !ScoreMod::kIsIdentity);

  PACKATTN_DEVICE BackwardWork work_of(const WorkTile& work_tile) const {
    const int length = work_tile.length;
    return {work_tile, gqa_, Mask(params_, length), workspace_.has_stats(length),
            kCanAccumulate && workspace_.has_dq_accum(length)};
  }

  PACKATTN_DEVICE void load(const WorkTile& work_tile) {
    const BackwardWork work = work_of(work_tile);
    const TmaSource source(params_, work.offset);
    const auto load_q = [&](const TileCoords& queries) {
      storage_.q_pipeline.produce_tma(
          (work.has_stats ? 2 : 3) * q_tile_bytes<kHeadDim>(gqa_), [&](auto reserved) {
            const QStage stage{reserved};
            source.load(stage.d_out(), maps_.d_out, queries, stage.full());
            if (!work.has_stats) source.load(stage.out(), maps_.out, queries, stage.full());
            source.load(stage.q(), maps_.q, queries, stage.full());
          });
    };
    if (work.kind == kQueryWork) {
      const KvRange kv_range = work.kv_range();
      work.for_each_consumer(kv_range, load_q);
#pragma unroll 1
      for (int tile = 0; tile < kv_range.num_tiles(); ++tile) {
        source.load_kv<kHeadDim>(storage_.kv_pipeline, maps_, kv_range.tile_keys(tile),
                                 work.kv_head);
      }
    } else if (work.kind == kDkvWork) {
#pragma unroll 1
      for (int consumer = 0; consumer < work.active_consumers(); ++consumer) {
        source.load_kv<kHeadDim>(storage_.kv_pipeline, maps_, work.keys(consumer),
                                 work_tile.kv_head);
      }
#pragma unroll 1
      for (int consumer = 0; work.uses_dq_accum && consumer < work.active_consumers(); ++consumer) {
        storage_.kv_pipeline.produce([](auto /*staging for dQ*/) {});
      }
      work.for_each_q_tile(load_q);
    }
  }

  PACKATTN_DEVICE void compute_stats(const WorkTile& work_tile) {
    const BackwardWork work = work_of(work_tile);
    const auto write = [&](const TileCoords& queries) { write_stats(work, queries); };
    if (work.kind == kQueryWork) work.for_each_consumer(work.kv_range(), write);
    if (work.kind == kDkvWork) work.for_each_q_tile(write);
  }

  // The loads from global memory are issued first, so they overlap the wait for the stage.
  PACKATTN_DEVICE void write_stats(const BackwardWork& work, const TileCoords& queries) {
    const int row = threadIdx.x - 32, index = queries.lse_index(params_, work.offset, row);
    const bool is_real = queries.contains(row);
    const float lse = ptx::load_global_4(params_.lse + index, is_real, INFINITY);
    const float d_lse = load_d_lse(params_, index, is_real && !work.has_stats);
    const RowStats* const group =
        workspace_.stats(params_, work.kv_head, work.offset + queries.token(row));
    const int head = queries.head(row) - work.kv_head * params_.group.value;
    float delta = ptx::load_global_4(&group[head].delta, is_real && work.has_stats, 0);

    const QStage stage{storage_.q_pipeline.consumer_wait()};
    if (!work.has_stats) {
      DotProduct<kElement> dot;
#pragma unroll 2
      for (int chunk = 0; chunk < kHeadDim / 8; ++chunk) {
        dot.add(ptx::load_shared_16(stage.out().chunk(row, chunk)),
                ptx::load_shared_16(stage.d_out().chunk(row, chunk)));
      }
      delta = is_real ? dot.total() - d_lse : 0;  // the gap of O holds an old dS
    }
    stage.stats().store(TileStats::kLse, row, lse * kLog2E);
    stage.stats().store(TileStats::kDelta, row, delta);
    __syncwarp();
    stage.ready().arrive(ptx::lane() == 0);
  }

  PACKATTN_DEVICE void pad(const WorkTile& work_tile) const {
    if (work_tile.kind != kPaddingWork) return;
    const SegmentRows<kHeadDim> rows{params_, work_tile.document(), work_tile.kv_head};
    pad_gradients<32>(params_, rows, work_tile.range, ptx::lane());
    __syncwarp();
  }

  const BackwardMaps& maps_;
  const BackwardParams& params_;
  const BackwardWorkspace& workspace_;
  const PackGqa& gqa_;
  BackwardStorage<kHeadDim> storage_;
};

struct BackwardLayout {
  BackwardLayout(const AttentionParams& params, const CudaDevice& device, void* memory)
      : arena(memory),
        gqa(PackGqa::of(params.group.value)),
        workspace(params, gqa.tiling(), kBlockN, arena),
        plan(params, workspace.split, device.multiprocessors, arena) {}

  Arena arena;
  const PackGqa gqa;
  const BackwardWorkspace workspace;
  const Plan plan;
};

}  // namespace

template <Element kElement, int kHeadDim, typename ScoreMod>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardMaps maps,
                    const __grid_constant__ BackwardParams params,
                    const BackwardWorkspace workspace, const PackGqa gqa, const Plan plan) {
  BackwardBlock<kElement, kHeadDim, ScoreMod> block(maps, params, workspace, gqa);
  run_warp_specialized([&] { BackwardStorage<kHeadDim>::initialize(gqa); },
                       [&](int warp) { block.produce(warp, plan); },
                       [&](int consumer) { block.consume(consumer); });
}

int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device) {
  return BackwardLayout(params, device, nullptr).arena.bytes();
}

void backward(const BackwardParams& params, const CudaDevice& device) {
  const BackwardLayout layout(params, device, params.workspace);
  const PackGqa& gqa = layout.gqa;
  const BackwardWorkspace& workspace = layout.workspace;
  preprocess(params, workspace, layout.plan, {}, device);

  const uint32_t head_bytes = params.head_dim * kElementBytes;
  const uint32_t token_bytes = params.heads * head_bytes;
  const StridedTensor out{params.out, int64_t{params.row_length.value} * token_bytes, token_bytes,
                          head_bytes};
  BackwardMaps maps{make_q_map(params, params.q, gqa),     make_kv_map(params, params.k),
                    make_kv_map(params, params.v),         make_q_map(params, out, gqa),
                    make_q_map(params, params.d_out, gqa), {}};
  if (workspace.has_dq_accum()) {
    const int64_t frags = workspace.accum_rows(params) * params.head_dim / kFragFloats;
    maps.dq_accum =
        make_matrix_map(workspace.dq_accum, frags, kFragFloats, params.head_dim / kFragSize);
  }
  specialize_with_score_mod(params, [&](auto element, auto head_dim, auto score_mod) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(backward_kernel<decltype(element)::value, kHeadDim, decltype(score_mod)>,
           {layout.plan.blocks, kThreads, BackwardStorage<kHeadDim>::kBytes}, device, maps, params,
           workspace, gqa, layout.plan);
  });
  sum_partials(params, workspace, device);
  if (workspace.has_dq_accum()) postprocess(params, workspace, gqa, device);
}

}  // namespace packattn::sm90
