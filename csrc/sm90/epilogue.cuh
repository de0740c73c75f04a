// The epilogue stores from registers straight to global memory. It occupies no pipeline stage and
// needs no barrier. Each row has its own predicate, so a partial tile stays inside its document.
#pragma once

#include "ptx/memory.cuh"
#include "sm90/tile_coords.cuh"

namespace packattn::sm90 {

// Lane m of a quad starts with word m of four 16-byte chunks, and ends with all of chunk m.
PACKATTN_DEVICE uint4 transpose_in_quad(uint4 x) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_high = ptx::lane() & distance;
    const uint32_t received = __shfl_xor_sync(ptx::kAllLanes, is_high ? low : high, distance);
    low = is_high ? received : low;
    high = is_high ? high : received;
  };
  exchange(x.x, x.y, 1), exchange(x.z, x.w, 1);
  exchange(x.x, x.z, 2), exchange(x.y, x.w, 2);
  return x;
}

// A contiguous [tokens, heads, head_dim] tensor, and the token at which a document starts in it.
struct OutputTensor {
  char* data;
  int heads, offset;
};

// Scales, rounds and stores this warp's rows of a tile. A quad stores 64 adjacent bytes at a time.
template <Element kElement, int kHeadDim, int kFrags>
PACKATTN_DEVICE void store_rows(const OutputTensor& target, const TileCoords& coords,
                                const AccFragment (&frags)[kFrags], PerRow factor) {
  if (ptx::uniform(warp_row()) + kFragSize <= coords.first_row()) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row() + AccFragment::row(half);
    const uint32_t index = (target.offset + coords.token(row)) * target.heads + coords.head(row);
    char* const start =
        target.data + uint64_t{index} * (kHeadDim * kElementBytes) + ptx::lane() % 4 * 16;
    const auto word = [&](int chunk) {
      const float* pair = frags[chunk / 2].x + chunk % 2 * 4 + 2 * half;
      return ptx::pack<kElement>(pair[0] * factor.half[half], pair[1] * factor.half[half]);
    };
#pragma unroll
    for (int chunk = 0; chunk < 2 * kFrags; chunk += 4) {
      const uint4 words{word(chunk), word(chunk + 1), word(chunk + 2), word(chunk + 3)};
      // The padding gets a store that never happens. If ptxas saw that part of a wgmma's
      // accumulator is unused, it would serialise the wgmma.
      const bool is_stored = chunk < kHeadDim / 8 ? coords.contains(row) : target.heads < 0;
      ptx::store_global_16(start + chunk * 16,
                           chunk < kHeadDim / 8 ? transpose_in_quad(words) : words, is_stored);
    }
  }
}

PACKATTN_DEVICE void store_lse(const ForwardParams& params, int offset, const TileCoords& coords,
                               PerRow lse) {
  const int half = ptx::lane() % 4, row = warp_row() + AccFragment::row(half);
  ptx::store_global_4(params.lse + coords.lse_index(params, offset, row),
                      half ? lse.half[1] : lse.half[0], half < 2 && coords.contains(row));
}

}  // namespace packattn::sm90
