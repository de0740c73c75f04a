// A pipeline of stages in shared memory, from one producer warp to several consumer warps.
//
// Every warp keeps its own position. A stage has two mbarriers: `full` completes when its data has
// arrived, and `empty` when every consumer has released it. A wait can only tell odd phases from
// even ones, so no warp may get a whole round ahead of another. Each consumer therefore waits for
// and releases every stage, in order, even those that it does not read.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/tma.cuh"

namespace packattn::sm90 {

// The stages start at `kStart` and their barriers at `kBarriers`, both in dynamic shared memory.
template <uint32_t kStart, int kCount, uint32_t kBytes, uint32_t kBarriers>
class Pipeline {
 public:
  static constexpr int kStages = kCount;
  static constexpr uint32_t kEnd = kStart + kCount * kBytes;
  static constexpr uint32_t kBarriersEnd = kBarriers + 2 * kCount * ptx::MbarrierPtr::kBytes;

  struct StageRef {
    uint32_t index, parity;

    PACKATTN_DEVICE uint32_t data() const {
      return ptx::dynamic_shared_memory() + kStart + index * kBytes;
    }
    PACKATTN_DEVICE ptx::MbarrierPtr full() const { return barrier(index); }
    PACKATTN_DEVICE ptx::MbarrierPtr empty() const { return barrier(kCount + index); }

    // Called by a whole warp, once its loads and its GEMMs have finished reading the stage.
    PACKATTN_DEVICE void release() const {
      __syncwarp();
      empty().arrive(ptx::lane() == 0);
    }
  };

  // Called by one thread.
  static PACKATTN_DEVICE void initialize(int consumer_warps) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      barrier(i).initialize(1);
      barrier(kCount + i).initialize(consumer_warps);
    }
  }

  // The stage that is `count` after the next one, for a count of at most `kStages`.
  PACKATTN_DEVICE StageRef ahead(uint32_t count) const {
    const uint32_t index = next_.index + count;
    return index < kCount ? StageRef{index, next_.parity}
                          : StageRef{index - kCount, next_.parity ^ 1};
  }

  // Moves to the next stage without waiting for it.
  PACKATTN_DEVICE StageRef advance() {
    const StageRef stage = next_;
    next_ = ahead(1);
    return stage;
  }

  // Waits for a free stage. One lane then calls `start(stage)`, to issue TMA loads of `bytes` in
  // all.
  template <typename Start>
  PACKATTN_DEVICE void produce_tma(uint32_t bytes, Start start) {
    const StageRef stage = producer_acquire();
    if (ptx::elect_one()) {
      stage.full().arrive_expecting(bytes);
      start(stage);
    }
    __syncwarp();
  }

  // The same for data that `write(stage)` stores itself.
  template <typename Write>
  PACKATTN_DEVICE void produce(Write write) {
    const StageRef stage = producer_acquire();
    if (ptx::elect_one()) {
      write(stage);
      stage.full().arrive();
    }
    __syncwarp();
  }

  // Waits until the next stage is full.
  PACKATTN_DEVICE StageRef consumer_wait() {
    const StageRef stage = advance();
    stage.full().wait(stage.parity);
    return stage;
  }

  PACKATTN_DEVICE void consumer_skip(int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) consumer_wait().release();
  }

 private:
  static PACKATTN_DEVICE ptx::MbarrierPtr barrier(uint32_t index) {
    return {ptx::dynamic_shared_memory() + kBarriers + index * ptx::MbarrierPtr::kBytes};
  }

  PACKATTN_DEVICE StageRef producer_acquire() {
    const StageRef stage = advance();
    stage.empty().wait(stage.parity ^ 1);
    return stage;
  }

  StageRef next_{0, 0};
};

}  // namespace packattn::sm90
