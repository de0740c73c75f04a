// How the kernels around the backward find their work: in runs of a few tokens, one to a warp.
#pragma once

#include <algorithm>

#include "common/tile_scheduler.cuh"

namespace packattn {

constexpr int kRunTokens = 4;

// Deals the runs to the warps of the blocks from `first_block` on. Neighbours go to different
// blocks, so a document's work spreads over the GPU. A warp calls `visit(segment, tokens)` for
// those of its runs that `is_wanted(segment, tokens)`. Most may not be, so each lane looks one up.
template <int kThreads, typename IsWanted, typename Visit>
PACKATTN_DEVICE void for_each_run(const AttentionParams& params, int first_block,
                                  IsWanted is_wanted, Visit visit) {
  const TileNumbering<kRunTokens> numbering{1};
  const int blocks = gridDim.x - first_block, warps = blocks * (kThreads / 32);
#pragma unroll 1
  for (int first = ptx::warp() * blocks + blockIdx.x - first_block;
       first <= numbering(params.tokens, params.num_segments); first += 32 * warps) {
    const int number = first + ptx::lane() * warps;
    int index = 0;
    for (int step = 1 << (31 - __clz(params.num_segments | 1)); step > 0; step >>= 1) {
      const int probe = min(index + step, params.num_segments);
      if (numbering(read_offset(params, probe), probe) <= number) index = probe;
    }
    const Segment own = read_segment(params, index);
    const uint32_t run = number - numbering(own.offset, index);
    const bool exists = run < (own.capacity + kRunTokens - 1) / kRunTokens;
#pragma unroll 1
    for (uint32_t lanes =
             ptx::ballot(exists && is_wanted(own, range_from(run * kRunTokens, kRunTokens)));
         lanes; lanes &= lanes - 1) {
      const auto from_lane = [&](int x) {
        return __shfl_sync(ptx::kAllLanes, x, 31 - __clz(lanes & -lanes));
      };
      visit(Segment{from_lane(own.offset), from_lane(own.length), from_lane(own.capacity)},
            range_from(from_lane(run) * kRunTokens, kRunTokens));
      __syncwarp();
    }
  }
}

// The lengths may leave a block nothing to do, so a small pack does not get one for every SM.
inline int blocks_for(int64_t most_work, int work_per_block, const CudaDevice& device) {
  return std::min<int64_t>((most_work + work_per_block - 1) / work_per_block,
                           device.multiprocessors);
}

}  // namespace packattn
