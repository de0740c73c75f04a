// The unit of computing and of skipping: 16 x 16 numbers in the registers of one warp.
#pragma once

#include "ptx/math.cuh"
#include "ptx/mma.cuh"

namespace packattn {

constexpr int kPiece = 16;

// The accumulator layout of mma.sync and of wgmma. With g = lane / 4 and c = 2 * (lane % 4):
//
//                column  c    c + 1   c + 8   c + 9
//   row g              x[0]   x[1]    x[4]    x[5]      half 0
//   row g + 8          x[2]   x[3]    x[6]    x[7]      half 1
struct Piece {
  float x[8];

  static PACKATTN_DEVICE constexpr int half(int element) { return element / 2 % 2; }
  static PACKATTN_DEVICE int row(int half) { return ptx::lane() / 4 + 8 * half; }

  // An element's column is `lane_column() + column_step(element)`.
  static PACKATTN_DEVICE int lane_column() { return ptx::lane() % 4 * 2; }
  static PACKATTN_DEVICE constexpr int column_step(int element) {
    return element / 4 * 8 + element % 2;
  }
};

// One number for each of the two rows that a lane has a part of.
struct PerRow {
  float half[2];

  PACKATTN_DEVICE float& of(int element) { return half[Piece::half(element)]; }
  PACKATTN_DEVICE float of(int element) const { return half[Piece::half(element)]; }

  PACKATTN_DEVICE PerRow operator+(PerRow x) const {
    return {half[0] + x.half[0], half[1] + x.half[1]};
  }
  PACKATTN_DEVICE PerRow operator*(float x) const { return {half[0] * x, half[1] * x}; }
};

template <int kCount>
PACKATTN_DEVICE void scale_rows(Piece (&pieces)[kCount], PerRow factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e) pieces[i].x[e] *= factor.of(e);
  }
}

template <int kCount>
PACKATTN_DEVICE void fill_rows(Piece (&pieces)[kCount], PerRow value) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e) pieces[i].x[e] = value.of(e);
  }
}

// The result has the layout of a left operand.
template <Element kElement>
PACKATTN_DEVICE ptx::Fragment round_piece(const Piece& piece) {
  ptx::Fragment rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    rounded.x[i] = ptx::pack<kElement>(piece.x[2 * i], piece.x[2 * i + 1]);
  return rounded;
}

PACKATTN_DEVICE PerRow diagonal(const Piece& piece) {
  const int row = Piece::row(0);
  return {ptx::quad_broadcast(row % 2 ? piece.x[1] : piece.x[0], row / 2),
          ptx::quad_broadcast(row % 2 ? piece.x[7] : piece.x[6], row / 2)};
}

}  // namespace packattn
