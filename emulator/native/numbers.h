// The 16-bit floating-point formats, written so that loops over lanes vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {

inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float x) { return std::bit_cast<uint32_t>(x); }

// What .ftz does to inputs and results.
inline float flush(float x) {
  return as_float(as_bits(x) & (as_bits(x) & 0x7f800000 ? ~0u : 0x80000000));
}

// `widen` reads the low 16 bits. `narrow` rounds to nearest, ties to even.
struct Bf16 {
  static float widen(uint32_t bits) { return as_float(bits << 16); }
  static uint32_t narrow(float x) {
    const uint32_t bits = as_bits(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct F16 {
  static float widen(uint32_t bits) {
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = as_bits(static_cast<float>(size) * 0x1p-24f);
    return as_float((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
  }
  static uint32_t narrow(float x) {
    const uint32_t size = as_bits(x) & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // The last place of 0.5 is 2^-24, so this addition does the rounding.
    const uint32_t subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    const uint32_t rounded = size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : 0x7c00;
    return x != x ? 0x7fff : rounded | (as_bits(x) >> 16 & 0x8000);
  }
};

}  // namespace emulator
