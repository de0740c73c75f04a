// Ranges of indices, and fast division.
#pragma once

#include "common/params.h"
#include "ptx/warp.cuh"

namespace packattn {

// Half-open; empty if `end <= begin`.
struct Range {
  int begin, end;

  __host__ PACKATTN_DEVICE bool empty() const { return end <= begin; }
  PACKATTN_DEVICE bool contains(int index) const { return begin <= index && index < end; }
  PACKATTN_DEVICE bool contains(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  PACKATTN_DEVICE Range operator&(Range other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
};

PACKATTN_DEVICE Range range_from(int begin, int size) { return {begin, begin + size}; }

PACKATTN_DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

// These three are exact for 0 <= x < 2^31.
__host__ PACKATTN_DEVICE int operator/(int x, const Divisor& divisor) {
#ifdef __CUDA_ARCH__
  return __umulhi(2u * x, divisor.multiplier) >> divisor.shift;
#else
  return x / divisor.value;
#endif
}

__host__ PACKATTN_DEVICE int ceil_div(int x, const Divisor& divisor) {
  return (x + divisor.value - 1) / divisor;
}

PACKATTN_DEVICE int operator%(int x, const Divisor& divisor) {
  return x - x / divisor * divisor.value;
}

}  // namespace packattn
