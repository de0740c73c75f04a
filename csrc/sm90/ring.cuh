// A queue of buffers in shared memory, from one warp that fills them to several that read them.
//
// Every warp keeps its own position. A buffer has two mbarriers: `full` completes when its contents
// have landed, and `empty` when every reader has released it. A wait can only tell odd phases from
// even ones, so no reader may lap or be lapped: each takes and releases every buffer, in order,
// even those that it has no use for.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

namespace packattn::sm90 {

// The buffers start at `kStart` and their barriers at `kBarriers`, both in dynamic shared memory.
template <uint32_t kStart, int kCount, uint32_t kBytes, uint32_t kBarriers>
class Ring {
 public:
  static constexpr int kBuffers = kCount;
  static constexpr uint32_t kEnd = kStart + kCount * kBytes;
  static constexpr uint32_t kBarriersEnd = kBarriers + 2 * kCount * ptx::Mbarrier::kBytes;

  struct Buffer {
    uint32_t index, parity;

    PACKATTN_DEVICE uint32_t data() const {
      return ptx::dynamic_shared_memory() + kStart + index * kBytes;
    }
    PACKATTN_DEVICE ptx::Mbarrier full() const { return barrier(index); }
    PACKATTN_DEVICE ptx::Mbarrier empty() const { return barrier(kCount + index); }

    // Called by a whole warp, once its loads and its products have finished with the buffer.
    PACKATTN_DEVICE void release() const {
      __syncwarp();
      empty().arrive(ptx::lane() == 0);
    }
  };

  // Called by one thread.
  static PACKATTN_DEVICE void initialize(int reading_warps) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      barrier(i).initialize(1);
      barrier(kCount + i).initialize(reading_warps);
    }
  }

  // The buffer that is `count` after the next one, for a count of at most a lap.
  PACKATTN_DEVICE Buffer ahead(uint32_t count) const {
    const uint32_t index = next_.index + count;
    return index < kCount ? Buffer{index, next_.parity} : Buffer{index - kCount, next_.parity ^ 1};
  }

  // The next buffer, whatever its state.
  PACKATTN_DEVICE Buffer advance() {
    const Buffer buffer = next_;
    next_ = ahead(1);
    return buffer;
  }

  // The writer's side. One lane calls `start(buffer)`, which must make `bytes` land in it.
  template <typename Start>
  PACKATTN_DEVICE void fill(uint32_t bytes, Start start) {
    const Buffer buffer = reserve();
    if (ptx::elect_one()) {
      buffer.full().arrive_expecting(bytes);
      start(buffer);
    }
    __syncwarp();
  }

  // The same for contents that `write(buffer)` stores itself.
  template <typename Write>
  PACKATTN_DEVICE void post(Write write) {
    const Buffer buffer = reserve();
    if (ptx::elect_one()) {
      write(buffer);
      buffer.full().arrive();
    }
    __syncwarp();
  }

  // The readers' side.
  PACKATTN_DEVICE Buffer take() {
    const Buffer buffer = advance();
    buffer.full().wait(buffer.parity);
    return buffer;
  }

  PACKATTN_DEVICE void skip(int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) take().release();
  }

 private:
  static PACKATTN_DEVICE ptx::Mbarrier barrier(uint32_t index) {
    return {ptx::dynamic_shared_memory() + kBarriers + index * ptx::Mbarrier::kBytes};
  }

  PACKATTN_DEVICE Buffer reserve() {
    const Buffer buffer = advance();
    buffer.empty().wait(buffer.parity ^ 1);
    return buffer;
  }

  Buffer next_{0, 0};
};

}  // namespace packattn::sm90
