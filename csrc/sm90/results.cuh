// Results go from a warp's registers straight to global memory. They hold no buffer up, need no
// barrier, and each row has its own predicate, so a short box never touches its neighbour.
#pragma once

#include "common/statistics.cuh"
#include "sm90/box.cuh"

namespace packattn::sm90 {

// Lane m of a quad gives word m of four chunks, and gets the four words of chunk m.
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

// A contiguous [tokens, heads, dim] tensor, and where a document starts in it.
struct Target {
  char* data;
  int heads, offset;
};

// Scales, rounds and stores this warp's rows of a box, 64 adjacent bytes to a quad.
template <Element kElement, int kPieces>
PACKATTN_DEVICE void store_rows(const Target& target, const Box& box,
                                const Piece (&pieces)[kPieces], PerRow factor) {
  if (!box.holds(ptx::uniform(warp_row()) + kPiece - 1)) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row() + Piece::row(half);
    const uint32_t index = (target.offset + box.token(row)) * target.heads + box.head(row);
    char* const start =
        target.data + uint64_t{index} * (kPieces * kPiece * kElementBytes) + ptx::lane() % 4 * 16;
    const auto word = [&](int chunk) {
      const float* pair = pieces[chunk / 2].x + chunk % 2 * 4 + 2 * half;
      return ptx::pack<kElement>(pair[0] * factor.half[half], pair[1] * factor.half[half]);
    };
#pragma unroll
    for (int chunk = 0; chunk < 2 * kPieces; chunk += 4) {
      const uint4 words{word(chunk), word(chunk + 1), word(chunk + 2), word(chunk + 3)};
      ptx::store_global_16(start + chunk * 16, transpose_in_quad(words), box.holds(row));
    }
  }
}

PACKATTN_DEVICE void store_lse(const Forward& problem, int offset, const Box& box, PerRow lse) {
  const int half = ptx::lane() % 4, row = warp_row() + Piece::row(half);
  ptx::store_global_4(problem.lse + box.lse_index(problem, offset, row),
                      half ? lse.half[1] : lse.half[0], half < 2 && box.holds(row));
}

}  // namespace packattn::sm90
