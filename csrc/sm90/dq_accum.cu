// The two small kernels around the non-deterministic backward of long documents. The preprocess
// kernel clears dq_accum and computes delta. The postprocess kernel rounds dq_accum into dQ.
//
// Thread roles. A block takes 64 tokens of one KV head, and each of its four warps takes 16 rows of
// every Q tile in them. There is no shared memory and no barrier.

#include "common/launch.cuh"
#include "common/rows.cuh"
#include "common/tile_scheduler.cuh"
#include "sm90/delta.cuh"
#include "sm90/dq_accum.cuh"
#include "sm90/epilogue.cuh"

namespace packattn::sm90 {
namespace {

constexpr int kThreads = 32 * kTileFrags;
using Numbering = LongTileNumbering<kTileRows, kLongDocument>;

// Calls `visit(segment, coords, dq_accum)` with this warp's part of each of the block's Q tiles.
template <int kHeadDim, typename Visit>
PACKATTN_DEVICE void for_each_q_tile(const BackwardParams& params,
                                     const BackwardWorkspace& workspace, PackGqa gqa,
                                     const TileGrid& grid, Visit visit) {
  const SegmentTile found = find_tile(params, Numbering{}, grid.tile_number(blockIdx.x));
  if (!workspace.accumulates(found.segment)) return;
  const Range tokens =
      range_from(found.tile * kTileRows, kTileRows) & Range{0, found.segment.length};
#pragma unroll 1
  for (int token = tokens.begin; token < tokens.end; token += gqa.tile_tokens()) {
#pragma unroll 1
    for (int head_set = 0; head_set < gqa.head_sets; ++head_set) {
      const TileCoords coords{range_from(token, gqa.tile_tokens()) & tokens,
                              gqa.first_head(grid.kv_head(blockIdx.x), head_set), gqa.log2};
      const int64_t frag =
          BackwardWorkspace::first_frag<kHeadDim>(params, found.segment.offset, coords);
      visit(found.segment, coords,
            reinterpret_cast<float4*>(workspace.dq_accum + frag * kFragFloats));
    }
  }
}

// One quad computes one row.
template <Element kElement, int kHeadDim>
PACKATTN_DEVICE void write_delta(const BackwardParams& params, float* delta, const Segment& segment,
                                 const TileCoords& coords, int row) {
  const SegmentRows<kHeadDim> rows{params, segment, 0};
  const bool is_real = coords.contains(row);
  const int quad_lane = ptx::lane() % 4, index = coords.lse_index(params, segment.offset, row);
  const char* const out =
      rows.at(params.out, params.heads, coords.token(row) * params.heads + coords.head(row));
  const char* const d_out = rows.at(params.d_out, coords.head(row)) +
                            int64_t{coords.token(row)} * params.d_out.token_stride;
  const float d_lse = load_d_lse(params, index, is_real);
  DotProduct<kElement> dot;
#pragma unroll
  for (int i = 0; i < kHeadDim / 32; ++i) {
    const int byte = (4 * i + quad_lane) * 16;
    dot.add(ptx::load_global_16(out + byte, is_real), ptx::load_global_16(d_out + byte, is_real));
  }
  ptx::store_global_4(delta + index, ptx::quad_sum(dot.total()) - d_lse, is_real && quad_lane == 0);
}

}  // namespace

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    preprocess_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                      const PackGqa gqa, const TileGrid grid) {
  const auto start = [&](const Segment& segment, const TileCoords& coords, float4* dq_accum) {
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      ptx::store_global_16(dq_accum + vector_index(i / 2, i % 2), {});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write_delta<kElement, kHeadDim>(params, workspace.delta, segment, coords,
                                      warp_row() + AccFragment::row(half));
    }
  };
  for_each_q_tile<kHeadDim>(params, workspace, gqa, grid, start);
}

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    postprocess_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                       const PackGqa gqa, const TileGrid grid) {
  const auto finish = [&](const Segment& segment, const TileCoords& coords,
                          const float4* dq_accum) {
    AccFragment d_q[kHeadDim / kFragSize];
#pragma unroll
    for (int n = 0; n < kHeadDim / kFragSize; ++n) {
      const float4 a = __ldg(dq_accum + vector_index(n, 0));
      const float4 b = __ldg(dq_accum + vector_index(n, 1));
      d_q[n] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
    store_rows<kElement>({params.d_q, params.heads, segment.offset}, coords, d_q,
                         {params.scale, params.scale});
  };
  for_each_q_tile<kHeadDim>(params, workspace, gqa, grid, finish);
}

namespace {

template <typename Kernel>
void launch_over_long_documents(Kernel kernel, const BackwardParams& params,
                                const CudaDevice& device) {
  const TileGrid grid(params, Numbering{});
  launch(kernel, {grid.blocks, kThreads, 0}, device, params, BackwardWorkspace(params),
         PackGqa(params.group.value), grid);
}

}  // namespace

void preprocess(const BackwardParams& params, const CudaDevice& device) {
  specialize(params, [&](auto element, auto head_dim) {
    launch_over_long_documents(
        preprocess_kernel<decltype(element)::value, decltype(head_dim)::value>, params, device);
  });
}

void postprocess(const BackwardParams& params, const CudaDevice& device) {
  specialize(params, [&](auto element, auto head_dim) {
    launch_over_long_documents(
        postprocess_kernel<decltype(element)::value, decltype(head_dim)::value>, params, device);
  });
}

}  // namespace packattn::sm90
