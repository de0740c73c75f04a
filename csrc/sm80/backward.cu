// The backward with a fixed order of sums, in one launch. A block takes 64 tokens of one document
// and key head: first as keys (key_pass.cuh), then as queries (query_pass.cuh). Under a causal mask
// the first job shrinks along the document as the second grows. No block waits for another.
//
// If there is a workspace, the blocks of a long document only fill in its records, a row piece to a
// warp with no shared memory or barrier, and backward_long.cu does the rest.

#include "common/launch.cuh"
#include "common/padding.cuh"
#include "common/workspace.cuh"
#include "sm80/kernels.h"
#include "sm80/key_pass.cuh"
#include "sm80/query_pass.cuh"

namespace packattn::sm80 {
namespace {

constexpr int kThreads = 32 * kStepPieces;

template <Element kElement, int kDim>
PACKATTN_DEVICE void start_records(const Backward& problem, const SlotRows<kDim>& rows,
                                   Range tokens) {
  const Range query_rows = rows.of_tokens(tokens) & rows.document();
  for (int row = query_rows.begin + ptx::warp() * kPiece; row < query_rows.end; row += kStep) {
    ChunkedRows<kDim> out, d_out;
    out.load(rows.queries(problem.out), row, query_rows.end);
    d_out.load(rows.queries(problem.d_out), row, query_rows.end);
    const PerRow lse = load_lse(problem, rows, row);
    const PerRow delta = subtract_d_lse(out.template dot<kElement>(d_out), problem, rows, row);
    start_record(records_of(problem, rows)[row / kPiece], {to_base_2(lse), delta});
  }
}

}  // namespace

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads, kDim == 64 ? 3 : 2)
    backward_kernel(const Backward problem, const Grid grid) {
  const Work work = find_work(problem, EverySlot<kStep>{1}, grid.tile_number(blockIdx.x));
  const SlotRows<kDim> rows{problem, work.slot, grid.kv_head(blockIdx.x)};
  const Range tokens = range_from(work.tile * kStep, kStep);
  pad_gradients<kThreads>(problem, rows, tokens, threadIdx.x);
  if (tokens.begin >= work.slot.length) return;
  if (is_long(problem, work.slot)) return start_records<kElement>(problem, rows, tokens);
  KeyPass<kElement, kDim>(problem, rows, tokens.begin).run();
  QueryPass<kElement, kDim>(problem, rows.anew(), tokens).run();
}

int64_t workspace_bytes(const Problem& problem) {
  return uses_workspace(problem) ? workspace_size(problem) : 0;
}

void backward(const Backward& problem, const Device& device) {
  const Grid grid(problem, EverySlot<kStep>{1});
  specialize(problem, [&](auto element, auto dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kDim = decltype(dim)::value;
    launch(backward_kernel<kElement, kDim>,
           {grid.blocks, kThreads, KeyPass<kElement, kDim>::kSharedBytes}, device, problem, grid);
  });
  if (problem.workspace) backward_long(problem, device);
}

}  // namespace packattn::sm80
