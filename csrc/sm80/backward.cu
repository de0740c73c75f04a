// The deterministic backward, in one launch. A block takes 64 tokens of one document and KV head.
// It computes their dK and dV (dkv_pass.cuh), and then their dQ (dq_pass.cuh). Under a causal mask
// the first pass shrinks along the document as the second grows. No block waits for another.
//
// Thread roles, shared memory and barriers. A block has four warps, and 80 KB at head dim 128 or 48
// KB at 64. dkv_mainloop.cuh has the roles, the map and the barrier order of the first pass, and
// dq_pass.cuh those of the second.
//
// If the call has a dq_accum, the blocks of a long document only preprocess: each warp clears
// dq_accum and stores the LSE and delta for 16 rows at a time, with no shared memory or barrier.
// backward_long.cu does the rest.

#include "common/launch.cuh"
#include "common/padding.cuh"
#include "common/tile_scheduler.cuh"
#include "sm80/dkv_pass.cuh"
#include "sm80/dq_accum.cuh"
#include "sm80/dq_pass.cuh"
#include "sm80/kernels.h"

namespace packattn::sm80 {
namespace {

constexpr int kThreads = 32 * kFragsM;

template <Element kElement, int kHeadDim>
PACKATTN_DEVICE void preprocess(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                                Range tokens) {
  const Range query_rows = rows.of_tokens(tokens) & rows.document();
  for (int row = query_rows.begin + ptx::warp() * kFragSize; row < query_rows.end; row += kBlockM) {
    RegisterRows<kHeadDim> out, d_out;
    out.load(rows.queries(params.out), row, query_rows.end);
    d_out.load(rows.queries(params.d_out), row, query_rows.end);
    const PerRow lse = load_lse(params, rows, row);
    const PerRow delta = subtract_d_lse(out.template dot<kElement>(d_out), params, rows, row);
    init_record(records_of(params, rows)[row / kFragSize], {to_base_2(lse), delta});
  }
}

}  // namespace

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads, kHeadDim == 64 ? 3 : 2)
    backward_kernel(const BackwardParams params, const TileGrid grid) {
  const SegmentTile found =
      find_tile(params, TileNumbering<kBlockN>{1}, grid.tile_number(blockIdx.x));
  const SegmentRows<kHeadDim> rows{params, found.segment, grid.kv_head(blockIdx.x)};
  const Range tokens = range_from(found.tile * kBlockN, kBlockN);
  pad_gradients<kThreads>(params, rows, tokens, threadIdx.x);
  if (tokens.begin >= found.segment.length) return;
  if (is_long(params, found.segment)) return preprocess<kElement>(params, rows, tokens);
  DkvPass<kElement, kHeadDim>(params, rows, tokens.begin).run();
  DqPass<kElement, kHeadDim>(params, rematerialize(rows), tokens).run();
}

int64_t backward_workspace_bytes(const AttentionParams& params) {
  return needs_dq_accum(params) ? dq_accum_bytes(params) : 0;
}

void backward(const BackwardParams& params, const CudaDevice& device) {
  const TileGrid grid(params, TileNumbering<kBlockN>{1});
  specialize(params, [&](auto element, auto head_dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(backward_kernel<kElement, kHeadDim>,
           {grid.blocks, kThreads, DkvPass<kElement, kHeadDim>::kSharedBytes}, device, params,
           grid);
  });
  if (params.workspace) backward_long(params, device);
}

}  // namespace packattn::sm80
