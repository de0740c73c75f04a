// The postprocess kernel of the non-deterministic backward. It rounds dq_accum into dQ.
//
// Thread roles. A block takes the Q tiles that start in 64 tokens of one KV head, and each of its
// four warps takes 16 rows of every tile. There is no shared memory and no barrier.

#include "common/launch.cuh"
#include "common/tile_scheduler.cuh"
#include "sm90/dq_accum.cuh"
#include "sm90/epilogue.cuh"

namespace packattn::sm90 {
namespace {

constexpr int kThreads = 32 * kTileFrags, kTokens = 64;
using Numbering = LongTileNumbering<kTokens, kLongDocument>;

}  // namespace

template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    postprocess_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                       const PackGqa gqa, const TileGrid grid) {
  const auto [segment, number] = find_tile(params, Numbering{}, grid.tile_number(blockIdx.x));
  if (!workspace.has_dq_accum(segment.length)) return;
  const auto tiles_before = [&, length = segment.length](int token) {
    return workspace.split.q.tiles_of({0, min(token, length)}).end;
  };
#pragma unroll 1
  for (int tile = tiles_before(number * kTokens); tile < tiles_before((number + 1) * kTokens);
       ++tile) {
#pragma unroll 1
    for (int head_set = 0; head_set < gqa.head_sets; ++head_set) {
      const TileCoords coords{gqa.tokens_of(tile, segment.length),
                              gqa.first_head(grid.kv_head(blockIdx.x), head_set), gqa};
      const int64_t frag = first_accum_frag<kHeadDim>(workspace, segment.offset, coords);
      const auto* accum = reinterpret_cast<const float4*>(workspace.dq_accum + frag * kFragFloats);
      AccFragment d_q[kHeadDim / kFragSize];
#pragma unroll
      for (int n = 0; n < kHeadDim / kFragSize; ++n) {
        const float4 a = __ldg(accum + vector_index(n, 0)), b = __ldg(accum + vector_index(n, 1));
        d_q[n] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      }
      store_rows<kElement, kHeadDim>({params.d_q, params.heads, segment.offset}, coords, d_q,
                                     {params.scale, params.scale});
    }
  }
}

void postprocess(const BackwardParams& params, const BackwardWorkspace& workspace, PackGqa gqa,
                 const CudaDevice& device) {
  const TileGrid grid(params, Numbering{});
  specialize(params, [&](auto element, auto head_dim) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    if constexpr (can_accumulate_dq(kHeadDim, false)) {
      launch(postprocess_kernel<decltype(element)::value, kHeadDim>, {grid.blocks, kThreads, 0},
             device, params, workspace, gqa, grid);
    }
  });
}

}  // namespace packattn::sm90
