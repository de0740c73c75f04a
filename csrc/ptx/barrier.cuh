// The barriers of sm_90: mbarriers in shared memory, and named barriers for a part of a block.
#pragma once

#include "ptx/warp.cuh"

namespace packattn::ptx {

// A phase completes when `arrivals` threads have arrived and all expected bytes have landed.
struct MbarrierPtr {
  static constexpr uint32_t kBytes = 8;

  uint32_t address;

  PACKATTN_DEVICE void initialize(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  PACKATTN_DEVICE void arrive(bool predicate = true) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address),
        "r"(int{predicate})
        : "memory");
  }

  PACKATTN_DEVICE void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits until the phase in progress no longer has this parity. So on a new barrier, a wait for
  // parity 1 returns at once.
  PACKATTN_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra.uni again;\n"
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Barrier 0 is that of __syncthreads.
PACKATTN_DEVICE void sync_named(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

PACKATTN_DEVICE void arrive_named(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// TMA and wgmma reach shared memory by a path of their own, the async proxy. A thread that has
// written there calls this before the barrier that hands the data to either.
PACKATTN_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace packattn::ptx
