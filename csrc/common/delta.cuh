// The parts of delta = rowsum(dO * O) - dLSE. It runs on the CUDA cores, in float32.
#pragma once

#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace packattn {

// A dot product, eight elements at a time, in two chains of additions.
template <Element kElement>
class DotProduct {
 public:
  PACKATTN_DEVICE void add(uint4 a, uint4 b) {
    add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
  }

  PACKATTN_DEVICE float total() const { return even_ + odd_; }

 private:
  PACKATTN_DEVICE void add(uint32_t a, uint32_t b) {
    const float2 x = ptx::unpack<kElement>(a), y = ptx::unpack<kElement>(b);
    even_ = fmaf(x.x, y.x, even_), odd_ = fmaf(x.y, y.y, odd_);
  }

  float even_ = 0, odd_ = 0;
};

PACKATTN_DEVICE float load_d_lse(const BackwardParams& params, int index, bool predicate) {
  return ptx::load_global_4(params.d_lse + index, predicate && params.d_lse, 0);
}

}  // namespace packattn
