// delta = rowsum(dO * O) for 16 rows, by one warp. O goes from global memory straight to registers.
#pragma once

#include "common/rows.cuh"
#include "sm80/gemm.cuh"

namespace packattn::sm80 {

PACKATTN_DEVICE PerRow diagonal(const AccFragment& frag) {
  const int row = AccFragment::row(0);
  return {ptx::quad_broadcast(row % 2 ? frag.x[1] : frag.x[0], row / 2),
          ptx::quad_broadcast(row % 2 ? frag.x[7] : frag.x[6], row / 2)};
}

// 16 rows in registers. Each quad holds two rows, in chunks of 16 bytes. That is not the order of
// columns that mma expects, but a dot product only needs both sides to agree. Odd quads start 64
// bytes further on, which keeps the loads from a swizzled tile free of bank conflicts.
template <int kHeadDim>
class RegisterRows {
 public:
  // Rows from `end` on are zeros.
  PACKATTN_DEVICE void load(const QueryRows& source, int first, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + AccFragment::row(half);
      const char* const start = source[row];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const auto* chunk = reinterpret_cast<const uint4*>(start) + (lane_chunk() ^ i % 2 * 4);
        const bool is_in_row = i / 2 * 64 + 64 <= kHeadDim || (lane_chunk() ^ i % 2 * 4) < 4;
        chunks_[half][i] = ptx::load_global_16(chunk + i / 2 * 8, row < end && is_in_row);
      }
    }
  }

  template <Element kElement>
  PACKATTN_DEVICE PerRow dot(const RegisterRows& other) const {
    return dot_chunks<kElement>([&](int half, int i) { return other.chunks_[half][i]; });
  }

  template <Element kElement>
  PACKATTN_DEVICE PerRow dot(SwizzledTile<kHeadDim> tile) const {
    const uint32_t lane = ptx::lane();
    const auto cursor = tile.cursor(lane / 4, lane % 8);
    return dot_chunks<kElement>(
        [&](auto half, auto i) { return cursor.template at<8 * half, 4 * i>().load_chunk(); });
  }

 private:
  static constexpr int kChunks = kPaddedColumns<kHeadDim> / 32;

  static PACKATTN_DEVICE int lane_chunk() { return ptx::lane() % 8; }

  // Takes the dot products from the diagonal of a GEMM. The rest is thrown away, and it still needs
  // a tenth of the instructions that unpacking and multiplying would.
  template <Element kElement, typename Chunk>
  PACKATTN_DEVICE PerRow dot_chunks(Chunk other) const {
    AccFragment acc{};
    unroll<kChunks>([&](auto i) {
      const uint4 a0 = other(Index<0>{}, i), a1 = other(Index<1>{}, i);
      const uint4 b0 = chunks_[0][i], b1 = chunks_[1][i];
      mma_fragment<kElement>(acc, {a0.x, a1.x, a0.y, a1.y}, {b0.x, b0.y, b1.x, b1.y});
      mma_fragment<kElement>(acc, {a0.z, a1.z, a0.w, a1.w}, {b0.z, b0.w, b1.z, b1.w});
    });
    return diagonal(acc);
  }

  uint4 chunks_[2][kChunks] = {};
};

}  // namespace packattn::sm80
