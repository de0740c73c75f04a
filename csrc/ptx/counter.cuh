// A counter in global memory that the blocks of a launch share.
#pragma once

#include "ptx/warp.cuh"

namespace packattn::ptx {

// If `present`, raises the counter and sets `count` to what it held. Nothing waits for the answer
// before `count` is used. An addition would wait: ptxas merges those of a warp, with a shuffle.
PACKATTN_DEVICE void count_up(uint32_t* counter, uint32_t& count, bool present) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], %3; }"
               : "+r"(count)
               : "l"(counter), "r"(int{present}), "n"(UINT32_MAX - 1));
}

}  // namespace packattn::ptx
