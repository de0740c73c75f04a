// The launch before a persistent kernel. Its first blocks each write a plan. In the backward, the
// others write the stats of the documents that have them, and clear their dq_accum.
//
// Thread roles in those other blocks. A warp takes four tokens at a time, and a quad one row. There
// is no shared memory and no barrier.

#include "common/delta.cuh"
#include "common/launch.cuh"
#include "common/planner.cuh"
#include "common/rows.cuh"
#include "common/small_kernels.cuh"
#include "common/softmax.cuh"
#include "common/token_runs.cuh"

namespace packattn {
namespace {

constexpr int kThreads = Planner::kThreads, kBytesPerBlock = 512 * 1024;

template <Element kElement, int kHeadDim>
PACKATTN_DEVICE void write_stats(const BackwardParams& params, const BackwardWorkspace& workspace,
                                 const Segment& segment, Range tokens) {
  const SegmentRows<kHeadDim> rows{params, segment, 0};
  const int quad_lane = ptx::lane() % 4;
#pragma unroll 2
  for (int first = 0; first < params.heads; first += 8 / kRunTokens) {
    const int token = tokens.begin + ptx::lane() / 4 % kRunTokens;
    const int head = first + ptx::lane() / 4 / kRunTokens;
    const int position = segment.offset + token, index = head * params.tokens + position;
    const bool is_real = token < tokens.end && head < params.heads;
    const char* const out = rows.at(params.out, params.heads, token * params.heads + head);
    const char* const d_out =
        ptx::advance(rows.at(params.d_out, head), token, params.d_out.token_stride);
    const float lse = ptx::load_global_4(params.lse + index, is_real, 0);
    const float d_lse = load_d_lse(params, index, is_real);
    DotProduct<kElement> dot;
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const int byte = (4 * i + quad_lane) * 16;
      dot.add(ptx::load_global_16(out + byte, is_real), ptx::load_global_16(d_out + byte, is_real));
    }
    const float delta = ptx::quad_sum(dot.total()) - d_lse;
    if (!is_real || quad_lane) continue;
    workspace.stats(params, head / params.group, position)[head % params.group] = {lse, delta};
    if (params.has_sinks) params.d_sinks[index] = sink_backward(params.sinks[head], lse, delta);
  }
}

// Tokens clear their share of the rows of their Q tiles, and the last token all that are left.
template <int kHeadDim>
PACKATTN_DEVICE void clear_dq_accum(const BackwardParams& params,
                                    const BackwardWorkspace& workspace, const Segment& segment,
                                    Range tokens) {
  const QTiling& q = workspace.split.q;
  const auto share_start = [&](int row) {
    return row / q.tile_rows * kTileRows + row % q.tile_rows * kTileRows / q.tile_rows;
  };
  const int begin = share_start(tokens.begin * q.packed_heads.value);
  const int end = tokens.end < segment.length ? share_start(tokens.end * q.packed_heads.value)
                                              : q.tiles_of({0, segment.length}).end * kTileRows;
  for (int head_set = 0; head_set < params.kv_heads * q.head_sets; ++head_set) {
    const int64_t row = int64_t{workspace.accum_tile(head_set, segment.offset)} * kTileRows + begin;
    for (int i = 4 * ptx::lane(); i < (end - begin) * kHeadDim; i += 4 * 32) {
      ptx::store_global_16(workspace.dq_accum + row * kHeadDim + i, {});
    }
  }
}

PACKATTN_DEVICE void pad_d_sinks(const BackwardParams& params, const Segment& segment, Range tile) {
  const int token = tile.begin + ptx::lane() % kRunTokens;
  const bool is_padding = Range{segment.length, segment.capacity}.contains(token);
  for (int head = ptx::lane() / kRunTokens; is_padding && head < params.heads;
       head += 32 / kRunTokens) {
    params.d_sinks[head * params.tokens + segment.offset + token] = 0;
  }
  __syncwarp();
}

}  // namespace

__global__ void __launch_bounds__(kThreads)
    plan_kernel(const AttentionParams params, const Plan plan) {
  Planner(params, plan).run();
}

struct Plans {
  Plan of_launch[2];
  int count;
};

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2)
    preprocess_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                      const __grid_constant__ Plans plans) {
  if (blockIdx.x < plans.count) return Planner(params, plans.of_launch[blockIdx.x]).run();
  const auto is_wanted = [&](const Segment& segment, Range) {
    return params.has_sinks || workspace.has_stats(segment.length);
  };
  for_each_run<kThreads>(params, plans.count, is_wanted, [&](const Segment& segment, Range tile) {
    if (params.has_sinks) pad_d_sinks(params, segment, tile);
    const Range tokens = tile & Range{0, segment.length};
    if (tokens.empty()) return;
    write_stats<kElement, kHeadDim>(params, workspace, segment, tokens);
    if (workspace.has_dq_accum(segment.length)) {
      clear_dq_accum<kHeadDim>(params, workspace, segment, tokens);
    }
  });
}

void write_plan(const AttentionParams& params, const Plan& plan, const CudaDevice& device) {
  launch(plan_kernel, {1, kThreads, 0}, device, params, plan);
}

void preprocess(const BackwardParams& params, const BackwardWorkspace& workspace, const Plan& plan,
                const Plan& long_plan, const CudaDevice& device) {
  const Plans plans{{plan, long_plan}, long_plan.size ? 2 : 1};
  const int64_t bytes = 2 * kElementBytes * int64_t{params.tokens} * params.heads * params.head_dim;
  const int blocks = workspace.has_stats() ? blocks_for(bytes, kBytesPerBlock, device) : 0;
  specialize(params, [&](auto element, auto head_dim) {
    launch(preprocess_kernel<decltype(element)::value, decltype(head_dim)::value>,
           {plans.count + blocks, kThreads, 0}, device, params, workspace, plans);
  });
}

}  // namespace packattn
