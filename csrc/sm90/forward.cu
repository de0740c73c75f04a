// The warp-specialised forward. A work tile is two Q tiles of one document, with GQA packed into
// the rows (pack_gqa.cuh). Its mainloop walks their KV range.
//
// Thread roles (warp_roles.cuh).
//   warp 0            the producer: runs the tile scheduler and issues the TMA loads
//   warps 1 to 3      write the output and LSE of padding
//   warpgroups 1, 2   the consumers: each holds 64 rows of Q and O in registers
// A consumer takes its KV tiles in pairs. The softmax of each pair overlaps the previous pair's PV
// GEMM. If one KV tile is left at the end, it runs alone.
//
// Shared memory is one pipeline of 224 KB, and 1 KB for the barriers and the work queue. A stage is
// two tiles, so there are 7 stages at head dim 128 and 14 at 64. A work tile fills them with
//   [Q of consumer 0, Q of consumer 1]  [K, V]  [K, V] ...
//
// Barriers are only the `full` and `empty` of each stage (pipeline.cuh); the consumers never wait
// for each other. A consumer releases Q once it is in registers, and K and V after the PV GEMM.

#include "common/padding.cuh"
#include "common/score_mod.cuh"
#include "common/small_kernels.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/gemm.cuh"
#include "sm90/kernels.h"
#include "sm90/kv_range.cuh"
#include "sm90/tile_scheduler.cuh"
#include "sm90/tma_load.cuh"

namespace packattn::sm90 {

struct ForwardMaps {
  CUtensorMap q, k, v;
};

namespace {

constexpr int kPaddingWarps = kWarpgroupWarps - 1;

template <int kHeadDim>
struct ForwardStorage {
  static constexpr uint32_t kPipelineBytes = 224 * 1024;
  static constexpr uint32_t kStageBytes = 2 * TmaTile<kHeadDim>::kBytes;

  using TilePipeline = Pipeline<0, kPipelineBytes / kStageBytes, kStageBytes, kPipelineBytes>;
  using Queue = WorkQueue<TilePipeline::kBarriersEnd>;

  static constexpr uint32_t kBytes = Queue::kEnd;
  static_assert(TilePipeline::kEnd == kPipelineBytes && kBytes <= kPipelineBytes + 1024);
  static_assert(TilePipeline::kStages >= 4, "a consumer holds two pairs of KV tiles");
};

PACKATTN_DEVICE KvRange kv_range_of(const WorkTile& work_tile, const PackGqa& gqa,
                                    const Mask& mask) {
  const auto [first, end] = work_tile.range;
  return {mask, gqa.tokens_of(first, mask.length),
          first + 1 < end ? gqa.tokens_of(first + 1, mask.length) : Range{0, 0}};
}

template <int kHeadDim>
PACKATTN_DEVICE void load_work_tile(const ForwardParams& params, const ForwardMaps& maps,
                                    PackGqa gqa, const WorkTile& work_tile,
                                    typename ForwardStorage<kHeadDim>::TilePipeline& pipeline) {
  const KvRange kv_range = kv_range_of(work_tile, gqa, Mask(params, work_tile.length));
  const TmaSource source(params, work_tile.offset);
  const int head = gqa.first_head(work_tile.kv_head, work_tile.index);
  const bool both = !kv_range.second.empty();
  pipeline.produce_tma((1 + both) * q_tile_bytes<kHeadDim>(gqa), [&](auto stage) {
    const TmaTile<kHeadDim> q{stage.data()};
    source.load(q, maps.q, {kv_range.first, head, gqa}, stage.full());
    if (both) source.load(q.next(), maps.q, {kv_range.second, head, gqa}, stage.full());
  });
#pragma unroll 1
  for (int tile = 0; tile < kv_range.num_tiles(); ++tile) {
    source.load_kv<kHeadDim>(pipeline, maps, kv_range.tile_keys(tile), work_tile.kv_head);
  }
}

// One consumer warpgroup's half of a work tile.
template <Element kElement, int kHeadDim, typename ScoreMod>
class ForwardConsumer {
  using TilePipeline = typename ForwardStorage<kHeadDim>::TilePipeline;
  using StageRef = typename TilePipeline::StageRef;

 public:
  PACKATTN_DEVICE ForwardConsumer(const ForwardParams& params, PackGqa gqa,
                                  const WorkTile& work_tile, int consumer, TilePipeline& pipeline)
      : params_(params),
        pipeline_(pipeline),
        consumer_(consumer),
        offset_(work_tile.offset),
        mask_(params, work_tile.length),
        kv_range_(kv_range_of(work_tile, gqa, mask_)),
        queries_{kv_range_.tokens(consumer), gqa.first_head(work_tile.kv_head, work_tile.index),
                 gqa} {}

  PACKATTN_DEVICE void run() {
    if (queries_.tokens.empty()) return pipeline_.consumer_skip(1 + kv_range_.num_tiles());
    read_q();
    const Range tiles = kv_range_.tiles_of(mask_, consumer_);
    const int count = tiles.end - tiles.begin;
    pipeline_.consumer_skip(tiles.begin);
    if (count > 1) mainloop(range_from(tiles.begin, count & ~1));
    if (count & 1) {
      const Range keys = kv_range_.tile_keys(tiles.end - 1);
      TileCoords{keys}.is_narrow() ? last_tile<kNarrowFrags>(keys) : last_tile<kTileFrags>(keys);
    }
    pipeline_.consumer_skip(kv_range_.num_tiles() - tiles.end);

    OnlineSoftmax::FinalStats stats = softmax_.finalize();
    if (params_.has_sinks) {
      stats.add_sinks(params_, [&](int row) { return queries_.head(warp_row() + row); });
    }
    store_rows<kElement, kHeadDim>({params_.out, params_.heads, offset_}, queries_, acc_,
                                   stats.inv_sum);
    store_lse(params_, offset_, queries_, stats.lse);
  }

 private:
  static constexpr int kHeadDimFrags = kHeadDim / kFragSize;

  static PACKATTN_DEVICE TmaTile<kHeadDim> k(StageRef stage) { return {stage.data()}; }
  static PACKATTN_DEVICE TmaTile<kHeadDim> v(StageRef stage) { return k(stage).next(); }

  // The softmax needs a positive scale, so the sign of a negative one moves to Q.
  PACKATTN_DEVICE void read_q() {
    const StageRef stage = pipeline_.consumer_wait();
    load_own_rows(q_, TmaTile<kHeadDim>{stage.data()}.next(consumer_));
    const uint32_t signs = params_.scale_log2 < 0 ? 0x80008000u : 0;
#pragma unroll
    for (ptx::Fragment& fragment : q_) {
#pragma unroll
      for (uint32_t& pair : fragment.x) pair ^= signs;
    }
    ptx::fence_async_proxy();
    stage.release();
  }

  PACKATTN_DEVICE void mainloop(Range tiles) {
    AccFragment scores[2][kTileFrags] = {};
    ptx::Fragment p[2][kTileFrags];
    StageRef held[2] = {pipeline_.consumer_wait(), pipeline_.consumer_wait()};
    issue_qk(scores, held);
    gemm_wait<0>(scores);
    mask_and_softmax(scores, tiles.begin);
    round_p(p, scores);

#pragma unroll 1
    for (int tile = tiles.begin + 2; tile < tiles.end; tile += 2) {
      const StageRef next[2] = {pipeline_.consumer_wait(), pipeline_.consumer_wait()};
      issue_qk(scores, next);
      issue_pv(p, held);
      gemm_wait<1>(scores);
      const PerRow rescale = mask_and_softmax(scores, tile);
      // ptxas moves a wgmma wait to the top of its basic block, which would put the softmax after
      // the PV GEMM. This wait returns at once, but it is a loop, and so it starts a new block.
      next[1].full().wait(next[1].parity);
      wait_for_pv(p, held);
      scale_rows(acc_, rescale);
      round_p(p, scores);
      held[0] = next[0], held[1] = next[1];
    }
    issue_pv(p, held);
    wait_for_pv(p, held);
  }

  template <int kFrags>
  PACKATTN_DEVICE void last_tile(Range keys) {
    AccFragment scores[1][kFrags] = {};
    ptx::Fragment p[1][kFrags];
    const StageRef held[1] = {pipeline_.consumer_wait()};
    issue_qk(scores, held);
    gemm_wait<0>(scores);
    modify_scores<ScoreMod>(params_, scores[0]);
    apply_mask_to_keys(scores[0], mask_, queries_, keys, -INFINITY);
    scale_rows(acc_, online_softmax(scores));
    round_p(p, scores);
    issue_pv(p, held);
    wait_for_pv(p, held);
  }

  template <int kTiles, int kFrags>
  PACKATTN_DEVICE void issue_qk(AccFragment (&scores)[kTiles][kFrags],
                                const StageRef (&stages)[kTiles]) {
    gemm_begin(q_);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) gemm_abt<kElement>(scores[t], q_, k(stages[t]));
    ptx::wgmma_commit();
  }

  template <int kTiles, int kFrags>
  PACKATTN_DEVICE void issue_pv(ptx::Fragment (&p)[kTiles][kFrags],
                                const StageRef (&stages)[kTiles]) {
    gemm_begin(acc_, p);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) gemm_ab<kElement>(acc_, p[t], v(stages[t]));
    ptx::wgmma_commit();
  }

  template <int kTiles, int kFrags>
  PACKATTN_DEVICE void wait_for_pv(ptx::Fragment (&p)[kTiles][kFrags],
                                   const StageRef (&stages)[kTiles]) {
    gemm_wait<0>(acc_, p);
#pragma unroll
    for (const StageRef& stage : stages) stage.release();
  }

  // Turns the scores of a pair of KV tiles into probabilities. Returns the factor that rescales O.
  PACKATTN_DEVICE PerRow mask_and_softmax(AccFragment (&scores)[2][kTileFrags], int tile) {
    modify_scores<ScoreMod>(params_, scores[0]), modify_scores<ScoreMod>(params_, scores[1]);
    const Range first = kv_range_.tile_keys(tile), second = kv_range_.tile_keys(tile + 1);
    if (!is_unmasked(mask_, queries_.tokens, {first.begin, second.end}, 2 * kTileRows)) {
      apply_mask_to_keys(scores[0], mask_, queries_, first, -INFINITY);
      apply_mask_to_keys(scores[1], mask_, queries_, second, -INFINITY);
    }
    const PerRow rescale = online_softmax(scores);
    pin(scores);
    return rescale;
  }

  template <int kTiles, int kFrags>
  PACKATTN_DEVICE PerRow online_softmax(AccFragment (&scores)[kTiles][kFrags]) {
    auto& flat = reinterpret_cast<AccFragment(&)[kTiles * kFrags]>(scores);
    const float scale_log2 = fabsf(params_.scale_log2);
    const PerRow rescale = softmax_.update_max<0>(OnlineSoftmax::lane_max(flat), scale_log2);
    softmax_.exp_and_sum(flat, scale_log2);
    return rescale;
  }

  template <int kTiles, int kFrags>
  static PACKATTN_DEVICE void round_p(ptx::Fragment (&p)[kTiles][kFrags],
                                      const AccFragment (&scores)[kTiles][kFrags]) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) round_fragments<kElement>(p[t], scores[t]);
  }

  const ForwardParams& params_;
  TilePipeline& pipeline_;
  const int consumer_, offset_;
  const Mask mask_;
  const KvRange kv_range_;
  const TileCoords queries_;

  ptx::Fragment q_[kHeadDimFrags];
  AccFragment acc_[TmaTile<kHeadDim>::kPaddedFrags] = {};
  OnlineSoftmax softmax_;
};

Plan make_plan(const AttentionParams& params, PackGqa gqa, const CudaDevice& device, Arena& arena) {
  WorkSplit split{gqa.tiling()};
  split.block_n = Divisor(kConsumers * kTileRows);
  split.query_lengths = kEveryLength, split.pads = true;
  return {params, split, device.multiprocessors, arena};
}

}  // namespace

template <Element kElement, int kHeadDim, typename ScoreMod>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardMaps maps,
                   const __grid_constant__ ForwardParams params, const PackGqa gqa,
                   const Plan plan) {
  typename ForwardStorage<kHeadDim>::TilePipeline pipeline;
  typename ForwardStorage<kHeadDim>::Queue work_queue;
  const auto initialize = [&] {
    pipeline.initialize(kConsumerWarps);
    work_queue.initialize();
  };
  const auto load = [&](const WorkTile& work_tile) {
    if (work_tile.kind == kQueryWork)
      load_work_tile<kHeadDim>(params, maps, gqa, work_tile, pipeline);
  };
  const auto pad = [&](const WorkTile& work_tile) {
    if (work_tile.kind != kPaddingWork) return;
    const SegmentRows<kHeadDim> rows{params, work_tile.document(), work_tile.kv_head};
    pad_output<32 * kPaddingWarps>(params, rows, rows.of_tokens(work_tile.range), threadIdx.x - 32);
    __syncwarp();
  };
  const auto produce = [&](int warp) {
    warp == 0 ? work_queue.fill(params, plan, load) : work_queue.for_each(pad);
  };
  const auto consume = [&](int consumer) {
    work_queue.for_each([&](const WorkTile& work_tile) {
      if (work_tile.kind != kQueryWork) return;
      ForwardConsumer<kElement, kHeadDim, ScoreMod>(params, gqa, work_tile, consumer, pipeline)
          .run();
      consumer ^= 1;
    });
  };
  run_warp_specialized(initialize, produce, consume);
}

int64_t forward_workspace_bytes(const AttentionParams& params, const CudaDevice& device) {
  Arena arena(nullptr);
  make_plan(params, PackGqa::of(params.group.value), device, arena);
  return arena.bytes();
}

void forward(const ForwardParams& params, const CudaDevice& device) {
  Arena arena(params.workspace);
  const PackGqa gqa = PackGqa::of(params.group.value);
  const Plan plan = make_plan(params, gqa, device, arena);
  write_plan(params, plan, device);
  const ForwardMaps maps{make_q_map(params, params.q, gqa), make_kv_map(params, params.k),
                         make_kv_map(params, params.v)};
  specialize_with_score_mod(params, [&](auto element, auto head_dim, auto score_mod) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(forward_kernel<kElement, kHeadDim, decltype(score_mod)>,
           {plan.blocks, kThreads, ForwardStorage<kHeadDim>::kBytes}, device, maps, params, gqa,
           plan);
  });
}

}  // namespace packattn::sm90
