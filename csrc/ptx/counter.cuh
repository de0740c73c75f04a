// A counter in global memory that the blocks of a launch share.
#pragma once

#include "ptx/warp.cuh"

namespace packattn::ptx {

// If `predicate`, increments the counter and sets `count` to its old value. The warp does not stall
// until `count` is used. With atomicAdd it would: ptxas merges a warp's additions with a shuffle.
PACKATTN_DEVICE void atomic_increment(uint32_t* counter, uint32_t& count, bool predicate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], %3; }"
               : "+r"(count)
               : "l"(counter), "r"(int{predicate}), "n"(UINT32_MAX - 1));
}

}  // namespace packattn::ptx
