// The deterministic backward. Persistent blocks take the work tiles of common/work_split.cuh: dK
// and dV of 64 keys (dkv_pass.cuh), or dQ of 128 query rows (dq_pass.cuh). No block waits for
// another.
//
// Thread roles, shared memory and barriers. A block has four warps, and 80 KB, or 48 KB at head dim
// 64. dkv_mainloop.cuh has the roles, the map and the barrier order of a dK/dV work tile, and
// dq_pass.cuh those of a query work tile. persistent.cuh adds two barriers between work tiles.
//
// If the call has a dq_accum, long documents are left to backward_long.cu.

#include "common/padding.cuh"
#include "common/small_kernels.cuh"
#include "sm80/backward_long.cuh"
#include "sm80/dkv_pass.cuh"
#include "sm80/dq_pass.cuh"
#include "sm80/kernels.h"

namespace packattn::sm80 {
namespace {

constexpr int kThreads = 32 * kFragsM;

template <int kHeadDim>
using Block = PersistentBlock<kMainloopBytes<kHeadDim, 1>>;

__host__ __device__ constexpr int blocks_per_multiprocessor(int head_dim, bool has_softcap) {
  return head_dim == 64 && !has_softcap ? 3 : 2;
}

struct BackwardLayout {
  BackwardLayout(const AttentionParams& params, const CudaDevice& device, void* memory)
      : arena(memory), workspace(params, {params.group, Divisor(kBlockM), 1}, kBlockN, arena) {
    WorkSplit split = workspace.split;
    split.dkv_lengths = split.query_lengths;
    specialize(params, [&](auto, auto head_dim) {
      const int most = blocks_per_multiprocessor(head_dim, params.has_softcap);
      plan = {params, split, Block<head_dim>::slots(device, most), arena};
    });
    if (workspace.has_dq_accum()) long_plan = make_long_plan(params, workspace, device, arena);
  }

  Arena arena;
  const BackwardWorkspace workspace;
  Plan plan, long_plan;
};

}  // namespace

template <Element kElement, int kHeadDim, typename ScoreMod>
__global__ void __launch_bounds__(kThreads,
                                  blocks_per_multiprocessor(kHeadDim, !ScoreMod::kIsIdentity))
    backward_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                    const Plan plan) {
  Block<kHeadDim>::for_each(params, plan, [&](const WorkTile& work_tile) {
    const SegmentRows<kHeadDim> rows{params, work_tile.document(), work_tile.kv_head};
    if (work_tile.kind == kDkvWork) {
      DkvPass<kElement, kHeadDim, ScoreMod>(params, workspace, rows, work_tile.index)
          .run(work_tile.range);
    } else if (work_tile.kind == kQueryWork) {
      DqPass<kElement, kHeadDim, ScoreMod>(params, workspace, rows).run(work_tile.range);
    } else {
      // The index is 0. It keeps ptxas from holding this thread's offsets in registers throughout.
      pad_gradients<kThreads>(params, rows, work_tile.range, threadIdx.x + work_tile.index);
      __syncwarp();
    }
  });
}

int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device) {
  return BackwardLayout(params, device, nullptr).arena.bytes();
}

void backward(const BackwardParams& params, const CudaDevice& device) {
  const BackwardLayout layout(params, device, params.workspace);
  const BackwardWorkspace& workspace = layout.workspace;
  preprocess(params, workspace, layout.plan, layout.long_plan, device);
  if (workspace.has_dq_accum()) backward_long(params, workspace, layout.long_plan, device);
  specialize_with_score_mod(params, [&](auto element, auto head_dim, auto score_mod) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(backward_kernel<decltype(element)::value, kHeadDim, decltype(score_mod)>,
           {layout.plan.blocks, kThreads, Block<kHeadDim>::kSharedBytes}, device, params, workspace,
           layout.plan);
  });
  sum_partials(params, workspace, device);
}

}  // namespace packattn::sm80
