// A fragment is an 8 x 8 matrix of 16-bit elements in one register of a warp. It is row-major: lane
// l holds elements 2l and 2l + 1. Every operand of ldmatrix, mma and wgmma is made of fragments.
#pragma once

#include "machine.h"

namespace emulator {

inline Lanes transposed(const Lanes& fragment) {
  typedef uint16_t Row __attribute__((vector_size(16)));
  auto rows = std::bit_cast<std::array<Row, 8>>(fragment);
  // Each perfect shuffle rotates an element's six-bit index by one. Three swap row and column.
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    const auto in = rows;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      rows[2 * i] = __builtin_shufflevector(in[i], in[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      rows[2 * i + 1] = __builtin_shufflevector(in[i], in[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
  return std::bit_cast<Lanes>(rows);
}

// Where a swizzle of `span` bytes (16 for none, 32, 64 or 128) puts an address of shared memory.
// TMA and wgmma share it: bits 7 and up are XORed into bits 4 and up.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - 16));
}

}  // namespace emulator
