// Scalar arithmetic that should be one instruction.
#pragma once

#include "common/params.h"
#include "ptx/warp.cuh"

namespace packattn::ptx {

PACKATTN_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

PACKATTN_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

PACKATTN_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Rounds two numbers into one register, `low` at the lower address.
template <Element kElement>
PACKATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kElement == Element::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The inverse of `pack`.
template <Element kElement>
PACKATTN_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kElement == Element::kBf16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    float2 x;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
    return x;
  }
}

}  // namespace packattn::ptx
