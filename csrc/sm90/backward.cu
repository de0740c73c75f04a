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

#include "common/padding.cuh"
#include "common/softmax.cuh"
#include "sm90/delta.cuh"
#include "sm90/dkv_consumer.cuh"
#include "sm90/dq_consumer.cuh"
#include "sm90/tma_load.cuh"

namespace packattn::sm90 {

struct BackwardMaps {
  CUtensorMap q, k, v, out, d_out, dq_accum;
};

using BackwardScheduler = TileScheduler<TileNumbering<kBlockN>>;

namespace {

template <Element kElement, int kHeadDim>
class BackwardBlock {
  using QStage = typename BackwardStorage<kHeadDim>::QStage;

 public:
  PACKATTN_DEVICE BackwardBlock(const BackwardMaps& maps, const BackwardParams& params,
                                const BackwardWorkspace& workspace, PackGqa gqa)
      : maps_(maps), params_(params), workspace_(workspace), gqa_(gqa) {}

  PACKATTN_DEVICE void produce(int warp, const BackwardScheduler& scheduler) {
    if (warp == 0) {
      scheduler.run(params_, storage_.work_queue,
                    [&](const WorkTile& work_tile) { load(work_tile); });
    } else if (warp <= kDeltaWarps) {
      storage_.work_queue.for_each([&](const WorkTile& work_tile) { compute_stats(work_tile); });
    } else {
      storage_.work_queue.for_each([&](const WorkTile& work_tile) { pad(work_tile); });
    }
  }

  PACKATTN_DEVICE void consume(int consumer) {
    storage_.work_queue.for_each([&](const WorkTile& work_tile) {
      const BackwardWork work = work_of(work_tile);
      if (work_tile.part == kDq) {
        work.for_each_kv_range([&](const KvRange& kv_range, int head_set) {
          DqConsumer<kElement, kHeadDim>(params_, work, kv_range, head_set, consumer, storage_)
              .run();
          consumer ^= 1;
        });
      } else if (work.has_dkv_work()) {
        DkvConsumer<kElement, kHeadDim>(params_, maps_.dq_accum, work, consumer, storage_).run();
        consumer ^= 1;
      }
    });
  }

 private:
  PACKATTN_DEVICE BackwardWork work_of(const WorkTile& work_tile) const {
    return {params_, workspace_, gqa_, work_tile};
  }

  PACKATTN_DEVICE void load(const WorkTile& work_tile) {
    const BackwardWork work = work_of(work_tile);
    const bool has_work = work_tile.part == kDq
                              ? work.has_dq_work()
                              : work_tile.tile * kBlockN < work_tile.segment.capacity;
    if (!has_work) return;
    storage_.work_queue.push(work_tile);

    const TmaSource source(params_, work_tile.segment);
    const auto load_q = [&](const TileCoords& queries) {
      storage_.q_pipeline.produce_tma(
          (work.uses_dq_accum ? 2 : 3) * TmaTile<kHeadDim>::kBytes, [&](auto reserved) {
            const QStage stage{reserved};
            source.load(stage.d_out(), maps_.d_out, queries, stage.full());
            if (!work.uses_dq_accum) source.load(stage.out(), maps_.out, queries, stage.full());
            source.load(stage.q(), maps_.q, queries, stage.full());
          });
    };
    if (work_tile.part == kDq) {
      work.for_each_kv_range([&](const KvRange& kv_range, int head_set) {
        work.for_each_consumer(kv_range, head_set, load_q);
#pragma unroll 1
        for (int tile = 0; tile < kv_range.num_tiles(); ++tile) {
          source.load_kv<kHeadDim>(storage_.kv_pipeline, maps_, kv_range.tile_keys(tile),
                                   work_tile.kv_head);
        }
      });
    } else if (work.has_dkv_work()) {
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
    if (work_tile.part == kDq) {
      work.for_each_kv_range([&](const KvRange& kv_range, int head_set) {
        work.for_each_consumer(kv_range, head_set, write);
      });
    } else if (work.has_dkv_work()) {
      work.for_each_q_tile(write);
    }
  }

  // The loads from global memory are issued first, so they overlap the wait for the stage.
  PACKATTN_DEVICE void write_stats(const BackwardWork& work, const TileCoords& queries) {
    const int row = threadIdx.x - 32, index = queries.lse_index(params_, work.offset, row);
    const bool is_real = queries.contains(row);
    const float lse = ptx::load_global_4(params_.lse + index, is_real, INFINITY);
    const float d_lse = load_d_lse(params_, index, is_real && !work.uses_dq_accum);
    float delta = ptx::load_global_4(workspace_.delta + index, is_real && work.uses_dq_accum, 0);

    const QStage stage{storage_.q_pipeline.consumer_wait()};
    if (!work.uses_dq_accum) {
      DotProduct<kElement> dot;
#pragma unroll 2
      for (int chunk = 0; chunk < kHeadDim / 8; ++chunk) {
        dot.add(ptx::load_shared_16(stage.out().chunk(row, chunk)),
                ptx::load_shared_16(stage.d_out().chunk(row, chunk)));
      }
      delta = dot.total() - d_lse;
    }
    stage.stats().store(TileStats::kLse, row, lse * kLog2E);
    stage.stats().store(TileStats::kDelta, row, delta);
    __syncwarp();
    stage.ready().arrive(ptx::lane() == 0);
  }

  PACKATTN_DEVICE void pad(const WorkTile& work_tile) const {
    if (work_tile.part != kDkv) return;
    const SegmentRows<kHeadDim> rows{params_, work_tile.segment, work_tile.kv_head};
    pad_gradients<32>(params_, rows, range_from(work_tile.tile * kBlockN, kBlockN), ptx::lane());
    __syncwarp();
  }

  const BackwardMaps& maps_;
  const BackwardParams& params_;
  const BackwardWorkspace& workspace_;
  const PackGqa gqa_;
  BackwardStorage<kHeadDim> storage_;
};

}  // namespace

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardMaps maps,
                    const __grid_constant__ BackwardParams params,
                    const BackwardWorkspace workspace, const PackGqa gqa,
                    const BackwardScheduler scheduler) {
  BackwardBlock<kElement, kHeadDim> block(maps, params, workspace, gqa);
  run_warp_specialized([] { BackwardStorage<kHeadDim>::initialize(); },
                       [&](int warp) { block.produce(warp, scheduler); },
                       [&](int consumer) { block.consume(consumer); });
}

int64_t backward_workspace_bytes(const AttentionParams& params) {
  return BackwardWorkspace::bytes(params);
}

void backward(const BackwardParams& params, const CudaDevice& device) {
  const PackGqa gqa(params.group.value);
  const BackwardWorkspace workspace(params);
  const BackwardScheduler scheduler(params, device, {1}, kNumParts, params.workspace);
  const uint32_t head_bytes = params.head_dim * kElementBytes;
  const uint32_t token_bytes = params.heads * head_bytes;
  const StridedTensor out{params.out, int64_t{params.row_length.value} * token_bytes, token_bytes,
                          head_bytes};
  BackwardMaps maps{make_q_map(params, params.q, gqa),     make_kv_map(params, params.k),
                    make_kv_map(params, params.v),         make_q_map(params, out, gqa),
                    make_q_map(params, params.d_out, gqa), {}};
  if (workspace.dq_accum) {
    maps.dq_accum = make_matrix_map(workspace.dq_accum, BackwardWorkspace::frags(params),
                                    kFragFloats, params.head_dim / kFragSize);
    preprocess(params, device);
  }
  specialize(params, [&](auto element, auto head_dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(backward_kernel<kElement, kHeadDim>,
           {scheduler.blocks(device), kThreads, BackwardStorage<kHeadDim>::kBytes}, device, maps,
           params, workspace, gqa, scheduler);
  });
  if (workspace.dq_accum) postprocess(params, device);
}

}  // namespace packattn::sm90
