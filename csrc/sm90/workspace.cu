// The two small kernels around the backward of long documents. One clears their sums and computes
// their delta; the other rounds the sums into dQ. A block takes 64 tokens of one key head, and each
// of its four warps 16 rows of every box in them. There is no shared memory and no barrier.

#include "common/launch.cuh"
#include "sm90/delta.cuh"
#include "sm90/results.cuh"
#include "sm90/workspace.cuh"

namespace packattn::sm90 {
namespace {

constexpr int kThreads = 32 * kTilePieces;
using Numbering = LongSlots<kTileRows, kLongDocument>;

// Calls `visit(slot, box, sums)` with this warp's sums of each of the block's boxes.
template <int kDim, typename Visit>
PACKATTN_DEVICE void for_each_box(const Backward& problem, const Workspace& workspace, Fold fold,
                                  const Grid& grid, Visit visit) {
  const Work work = find_work(problem, Numbering{}, grid.tile_number(blockIdx.x));
  if (!workspace.holds(work.slot)) return;
  const Range tokens = range_from(work.tile * kTileRows, kTileRows) & Range{0, work.slot.length};
#pragma unroll 1
  for (int token = tokens.begin; token < tokens.end; token += fold.tile_tokens()) {
#pragma unroll 1
    for (int bundle = 0; bundle < fold.bundles; ++bundle) {
      const Box box{range_from(token, fold.tile_tokens()) & tokens,
                    fold.first_head(grid.kv_head(blockIdx.x), bundle), fold.log2};
      const int64_t piece = Workspace::first_piece<kDim>(problem, work.slot.offset, box);
      visit(work.slot, box, reinterpret_cast<float4*>(workspace.sums + piece * kPieceFloats));
    }
  }
}

// A quad to a row.
template <Element kElement, int kDim>
PACKATTN_DEVICE void write_delta(const Backward& problem, float* delta, const Slot& slot,
                                 const Box& box, int row) {
  const SlotRows<kDim> rows{problem, slot, 0};
  const bool present = box.holds(row);
  const int member = ptx::lane() % 4, index = box.lse_index(problem, slot.offset, row);
  const char* const out =
      rows.at(problem.out, problem.heads, box.token(row) * problem.heads + box.head(row));
  const char* const d_out =
      rows.at(problem.d_out, box.head(row)) + int64_t{box.token(row)} * problem.d_out.token_stride;
  const float d_lse = load_d_lse(problem, index, present);
  Dot<kElement> dot;
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i) {
    const int byte = (4 * i + member) * 16;
    dot.add(ptx::load_global_16(out + byte, present), ptx::load_global_16(d_out + byte, present));
  }
  ptx::store_global_4(delta + index, ptx::quad_sum(dot.total()) - d_lse, present && member == 0);
}

}  // namespace

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads)
    start_sums_kernel(const Backward problem, const Workspace workspace, const Fold fold,
                      const Grid grid) {
  const auto start = [&](const Slot& slot, const Box& box, float4* sums) {
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) ptx::store_global_16(sums + vector_index(i / 2, i % 2), {});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write_delta<kElement, kDim>(problem, workspace.delta, slot, box,
                                  warp_row() + Piece::row(half));
    }
  };
  for_each_box<kDim>(problem, workspace, fold, grid, start);
}

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads)
    finish_sums_kernel(const Backward problem, const Workspace workspace, const Fold fold,
                       const Grid grid) {
  const auto finish = [&](const Slot& slot, const Box& box, const float4* sums) {
    Piece d_q[kDim / kPiece];
#pragma unroll
    for (int n = 0; n < kDim / kPiece; ++n) {
      const float4 a = __ldg(sums + vector_index(n, 0)), b = __ldg(sums + vector_index(n, 1));
      d_q[n] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
    store_rows<kElement>({problem.d_q, problem.heads, slot.offset}, box, d_q,
                         {problem.scale, problem.scale});
  };
  for_each_box<kDim>(problem, workspace, fold, grid, finish);
}

namespace {

template <typename Kernel>
void launch_on_sums(Kernel kernel, const Backward& problem, const Device& device) {
  const Grid grid(problem, Numbering{});
  launch(kernel, {grid.blocks, kThreads, 0}, device, problem, Workspace(problem),
         Fold(problem.group.value), grid);
}

}  // namespace

void start_sums(const Backward& problem, const Device& device) {
  specialize(problem, [&](auto element, auto dim) {
    launch_on_sums(start_sums_kernel<decltype(element)::value, decltype(dim)::value>, problem,
                   device);
  });
}

void finish_sums(const Backward& problem, const Device& device) {
  specialize(problem, [&](auto element, auto dim) {
    launch_on_sums(finish_sums_kernel<decltype(element)::value, decltype(dim)::value>, problem,
                   device);
  });
}

}  // namespace packattn::sm90
