// Warp specialisation. Warpgroup 0 is the producer warpgroup, and gives most of its registers to
// warpgroups 1 and 2, the consumers.
//
// A work tile has two halves, one for each consumer warpgroup, and the consumer index says which.
// The consumers swap indices after every work tile, so that a run of documents which fill only the
// first half keeps both busy. No result depends on which warpgroup computed it.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

namespace packattn::sm90 {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 32 * kWarpgroupWarps;
constexpr int kConsumers = 2, kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
constexpr uint32_t kSharedLimit = 227 * 1024;

// Every thread starts with 168 registers, and the block's total cannot grow.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
static_assert(kProducerRegisters + kConsumers * kConsumerRegisters == (1 + kConsumers) * 168);

// Runs a block. One thread calls `initialize()`. Then the warps of warpgroup 0 call
// `produce(warp)`, and the consumers call `consume(consumer)`.
template <typename Initialize, typename Produce, typename Consume>
PACKATTN_DEVICE void run_warp_specialized(Initialize initialize, Produce produce, Consume consume) {
  if (threadIdx.x == 0) {
    initialize();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  const int warp = ptx::warp();
  if (warp < kWarpgroupWarps) {
    ptx::warpgroup_reg_dealloc<kProducerRegisters>();
    produce(warp);
  } else {
    ptx::warpgroup_reg_alloc<kConsumerRegisters>();
    consume(warp / kWarpgroupWarps - 1);
  }
}

}  // namespace packattn::sm90
