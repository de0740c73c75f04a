// A thread's place in its block, and exchanges between the lanes of a warp.
#pragma once

#include <cstdint>

#define PACKATTN_DEVICE __device__ __forceinline__

namespace packattn::ptx {

constexpr uint32_t kAllLanes = 0xffffffffu;

PACKATTN_DEVICE int lane() { return threadIdx.x % 32; }

// The shuffle tells ptxas that all lanes agree, so it branches on the result without guarding
// against divergence and may keep it in a uniform register.
PACKATTN_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

PACKATTN_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

// A quad is the four lanes that hold one row of an accumulator.
PACKATTN_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

PACKATTN_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

PACKATTN_DEVICE float quad_broadcast(float x, int member) {
  return __shfl_sync(kAllLanes, x, (lane() & ~3) | member);
}

}  // namespace packattn::ptx
