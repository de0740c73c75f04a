// A fragment is a 16 x 16 matrix in the registers of one warp. Tiles are counted in fragments. A
// "row fragment" is 16 rows of a tile, and a "key fragment" the scores or rows of 16 keys.
#pragma once

#include "ptx/math.cuh"
#include "ptx/mma.cuh"

namespace packattn {

constexpr int kFragSize = 16;

// A float32 fragment, in the accumulator layout of mma.sync and of wgmma. Each lane has eight
// elements of two rows. With g = lane / 4 and c = 2 * (lane % 4):
//
//                column  c    c + 1   c + 8   c + 9
//   row g              x[0]   x[1]    x[4]    x[5]      half 0
//   row g + 8          x[2]   x[3]    x[6]    x[7]      half 1
struct AccFragment {
  float x[8];

  static PACKATTN_DEVICE constexpr int half(int element) { return element / 2 % 2; }
  static PACKATTN_DEVICE int row(int half) { return ptx::lane() / 4 + 8 * half; }

  // An element's column is `lane_column() + column_step(element)`.
  static PACKATTN_DEVICE int lane_column() { return ptx::lane() % 4 * 2; }
  static PACKATTN_DEVICE constexpr int column_step(int element) {
    return element / 4 * 8 + element % 2;
  }

  PACKATTN_DEVICE void operator*=(const AccFragment& other) {
#pragma unroll
    for (int e = 0; e < 8; ++e) x[e] *= other.x[e];
  }
};

// One value for each of a lane's two rows, such as row_max, the LSE or delta.
struct PerRow {
  float half[2];

  PACKATTN_DEVICE float& of(int element) { return half[AccFragment::half(element)]; }
  PACKATTN_DEVICE float of(int element) const { return half[AccFragment::half(element)]; }

  PACKATTN_DEVICE PerRow operator+(PerRow x) const {
    return {half[0] + x.half[0], half[1] + x.half[1]};
  }
  PACKATTN_DEVICE PerRow operator*(float x) const { return {half[0] * x, half[1] * x}; }
};

template <int kCount>
PACKATTN_DEVICE void scale_rows(AccFragment (&frags)[kCount], PerRow factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e) frags[i].x[e] *= factor.of(e);
  }
}

// Rounds to 16 bits. The result has the register layout of a GEMM's A operand.
template <Element kElement>
PACKATTN_DEVICE ptx::Fragment round_fragment(const AccFragment& frag) {
  ptx::Fragment rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded.x[i] = ptx::pack<kElement>(frag.x[2 * i], frag.x[2 * i + 1]);
  return rounded;
}

}  // namespace packattn
