// Lane and warp indices, and exchanges between the lanes of a warp.
#pragma once

#include <cstdint>

#define PACKATTN_DEVICE __device__ __forceinline__

namespace packattn::ptx {

constexpr uint32_t kAllLanes = 0xffffffffu;

// Opaque to the optimiser, which would otherwise hoist dozens of addresses out of each loop.
PACKATTN_DEVICE int lane() {
  uint32_t lane = threadIdx.x % 32;
  asm volatile("" : "+r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

// Moves a number that all lanes agree on to a uniform register. ptxas then branches on it without
// guarding against divergence. A shuffle says the same, but in large kernels ptxas loses the hint.
PACKATTN_DEVICE int uniform(int x) { return __reduce_max_sync(kAllLanes, x); }

PACKATTN_DEVICE int warp() { return uniform(threadIdx.x / 32); }

// __syncthreads, after which `own_warp` is read again. That ends the live range of every value
// derived from it. Otherwise ptxas keeps the addresses and masks of one phase of a loop in
// registers through the next, where the accumulators leave no room, and spills.
PACKATTN_DEVICE void barrier(int& own_warp) {
  __syncthreads();
  own_warp = warp();
}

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

PACKATTN_DEVICE float quad_broadcast(float x, int quad_lane) {
  return __shfl_sync(kAllLanes, x, (lane() & ~3) | quad_lane);
}

}  // namespace packattn::ptx
