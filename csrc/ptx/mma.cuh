// The warp-wide matrix instructions of sm_80.
#pragma once

#include "common/params.h"
#include "ptx/warp.cuh"

namespace packattn::ptx {

// A 16 x 16 operand of 16-bit elements, held by a warp as four 8 x 8 matrices.
struct Fragment {
  uint32_t x[4];
};

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i, less `kOffset` bytes.
template <int kOffset = 0>
PACKATTN_DEVICE Fragment ldmatrix(uint32_t address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3])
               : "r"(address), "n"(kOffset));
  return f;
}

template <int kOffset = 0>
PACKATTN_DEVICE Fragment ldmatrix_trans(uint32_t address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3])
               : "r"(address), "n"(kOffset));
  return f;
}

#define PACKATTN_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                      \
               ".f32 "                                                                     \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"       \
               : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])                            \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b[0]), "r"(b[1]), \
                 "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]))

// c (16 x 8, four registers) += a (16 x 16) times b (16 x 8, two registers).
template <Element kElement>
PACKATTN_DEVICE void mma(float* c, const Fragment& a, const uint32_t* b) {
  if constexpr (kElement == Element::kBf16) {
    PACKATTN_MMA("bf16");
  } else {
    PACKATTN_MMA("f16");
  }
}

#undef PACKATTN_MMA

}  // namespace packattn::ptx
