// The loop of a persistent block. Warp 0 draws a ticket and finds its work tile (common/plan.cuh).
// That stays in shared memory while it runs, so that it need not stay in registers.
#pragma once

#include <cstddef>

#include "common/plan.cuh"
#include "common/rows.cuh"

namespace packattn::sm80 {

// `kOffset` is the place of the work tile in dynamic shared memory.
template <uint32_t kOffset>
struct PersistentBlock {
  static constexpr int kSharedBytes = kOffset + WorkTile::kBytes;

  // How many such blocks the GPU holds, if registers allow `most` on a multiprocessor. The system
  // keeps 1 KB of shared memory for each.
  static int slots(const CudaDevice& device, int most) {
    return device.multiprocessors *
           std::min(most, (device.shared_memory + 1024) / (kSharedBytes + 1024));
  }

  static PACKATTN_DEVICE WorkTile work_tile() { return WorkTile::load(address()); }

  // One field of it. Reading that again where it is needed frees a register for the accumulators.
  template <uint32_t kByte>
  static PACKATTN_DEVICE int field() {
    return ptx::load_shared_4(address() + kByte);
  }

  template <int kHeadDim>
  static PACKATTN_DEVICE SegmentRows<kHeadDim> rows(const AttentionParams& params, int length) {
    return {params,
            {field<offsetof(WorkTile, offset)>(), length, length},
            field<offsetof(WorkTile, kv_head)>()};
  }

  static PACKATTN_DEVICE int first_q_tile() {
    return ptx::uniform(field<offsetof(WorkTile, range)>());
  }

  // Calls `visit(work_tile)`, after a barrier, for every work tile of the block.
  template <typename Visit>
  static PACKATTN_DEVICE void for_each(const AttentionParams& params, const Plan& plan,
                                       Visit visit) {
    for (publish(params, plan, [] { return blockIdx.x; });;) {
      const WorkTile next = work_tile();
      if (next.kind == kNoWork) return;
      visit(next);
      __syncthreads();
      publish(params, plan, [&] {
        uint32_t drawn = 0;
        plan.draw(drawn);
        return Plan::ticket(drawn);
      });
    }
  }

 private:
  template <typename Ticket>
  static PACKATTN_DEVICE void publish(const AttentionParams& params, const Plan& plan,
                                      Ticket ticket) {
    if (ptx::warp() == 0) {
      const WorkTile found = plan.find(params, ticket());
      if (ptx::lane() == 0) found.store(address());
    }
    __syncthreads();
  }

  static PACKATTN_DEVICE uint32_t address() { return ptx::dynamic_shared_memory() + kOffset; }
};

}  // namespace packattn::sm80
