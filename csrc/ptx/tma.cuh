// TMA, the tensor memory accelerator of sm_90. One thread starts the copy of a whole box.
#pragma once

#include <cuda.h>

#include "ptx/barrier.cuh"

namespace packattn::ptx {

// Elements of the box that lie outside the tensor are not read, and arrive as zeros. `full_barrier`
// counts the bytes of the whole box. The map must be a __grid_constant__ parameter.
PACKATTN_DEVICE void tma_load(uint32_t shared, const CUtensorMap& map, const int (&corner)[5],
                              MbarrierPtr full_barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4]),
      "r"(full_barrier.address)
      : "memory");
}

// Adds a box of shared memory to global memory, each element atomically.
PACKATTN_DEVICE void tma_reduce_add(const CUtensorMap& map, int column, int row, uint32_t shared) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(shared)
      : "memory");
}

// Waits until this thread's `tma_reduce_add` calls have read their shared memory.
PACKATTN_DEVICE void tma_wait_for_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// True in one lane of a whole warp, the same one every time. ptxas knows that the branch has a
// single thread; under `lane() == 0` it wraps every copy in a loop over lanes.
PACKATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

}  // namespace packattn::ptx
