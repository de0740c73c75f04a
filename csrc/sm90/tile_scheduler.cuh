// The dynamic persistent tile scheduler. There is one block to a multiprocessor, and it runs one
// work tile after another.
//
// The producer warp draws a ticket, and finds its work tile in the plan (common/plan.cuh). It
// pushes the work tile to a queue in shared memory, for the other warps, and issues its loads. So
// the producer runs ahead of the consumers, across documents, as far as the stages allow. Both
// sides derive the order of tiles from the work tile with the same code.
#pragma once

#include "common/plan.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/warp_roles.cuh"

namespace packattn::sm90 {

constexpr int kWorkQueueDepth = 4;

// Carries work tiles from the producer to all other warps. The barriers lie after the entries.
template <uint32_t kStart>
class WorkQueue {
  using Entries = Pipeline<kStart, kWorkQueueDepth, WorkTile::kBytes,
                           kStart + kWorkQueueDepth * WorkTile::kBytes>;
  static_assert(kStart % 16 == 0);

 public:
  static constexpr uint32_t kEnd = Entries::kBarriersEnd;

  static PACKATTN_DEVICE void initialize() { Entries::initialize(kThreads / 32 - 1); }

  // The producer's loop. `load(work_tile)` issues the loads of each work tile that it has pushed.
  template <typename Load>
  PACKATTN_DEVICE void fill(const AttentionParams& params, const Plan& plan, Load load) {
    bool prefetch = ptx::uniform(__ldg(&plan.entries[0].segment.length)) <= kShortDocument;
    for (int ticket = blockIdx.x;;) {
      uint32_t drawn = 0;
      plan.draw(drawn, prefetch);
      const WorkTile work_tile = plan.find(params, ticket);
      entries_.produce([&](auto stage) { work_tile.store(stage.data()); });
      if (work_tile.kind == kNoWork) return;
      load(work_tile);
      plan.draw(drawn, !prefetch);
      ticket = Plan::ticket(drawn);
      prefetch = work_tile.length <= kShortDocument;
    }
  }

  // Calls `visit(work_tile)` for every work tile of the block.
  template <typename Visit>
  PACKATTN_DEVICE void for_each(Visit visit) {
    while (true) {
      const auto stage = entries_.consumer_wait();
      const WorkTile work_tile = WorkTile::load(stage.data());
      stage.release();
      if (work_tile.kind == kNoWork) return;
      visit(work_tile);
    }
  }

 private:
  // Among short documents the atomic's latency matters, so the next ticket is drawn a work tile
  // ahead. Among longer ones, that would keep work from a block that is idle.
  static constexpr int kShortDocument = 64;

  Entries entries_;
};

}  // namespace packattn::sm90
