// The dynamic persistent tile scheduler. There is one block to a multiprocessor, and it runs one
// work tile after another.
//
// The producer warp takes a work index from an atomic counter, and finds its work tile in
// cu_seqlens. It pushes the work tile to a queue in shared memory, for the other warps, and issues
// its loads. So the producer runs ahead of the consumers, across documents, as far as the stages
// allow. Both sides derive the order of tiles from the work tile with the same code.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/tile_scheduler.cuh"
#include "ptx/counter.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/warp_roles.cuh"

namespace packattn::sm90 {

struct WorkTile {
  Segment segment;
  int tile;  // counted from the start of the segment; negative when no work is left
  int kv_head;
  int part;  // the head set in the forward, and a BackwardPart in the backward
};

constexpr int kWorkQueueDepth = 4;

// Carries work tiles from the producer to all other warps. The barriers lie after the entries.
template <uint32_t kStart>
class WorkQueue {
  static constexpr uint32_t kEntryBytes = 32;
  using Entries =
      Pipeline<kStart, kWorkQueueDepth, kEntryBytes, kStart + kWorkQueueDepth * kEntryBytes>;
  static_assert(kStart % 16 == 0);

 public:
  static constexpr uint32_t kEnd = Entries::kBarriersEnd;

  static PACKATTN_DEVICE void initialize() { Entries::initialize(kThreads / 32 - 1); }

  PACKATTN_DEVICE void push(const WorkTile& work_tile) {
    entries_.produce([&](auto stage) {
      const Segment& segment = work_tile.segment;
      ptx::store_shared_16(stage.data(),
                           make_uint4(segment.offset, segment.length, segment.capacity, 0));
      ptx::store_shared_16(stage.data() + 16,
                           make_uint4(work_tile.tile, work_tile.kv_head, work_tile.part, 0));
    });
  }

  // Calls `visit(work_tile)` for every work tile of the block.
  template <typename Visit>
  PACKATTN_DEVICE void for_each(Visit visit) {
    while (true) {
      const auto stage = entries_.consumer_wait();
      const uint4 a = ptx::load_shared_16(stage.data());
      const uint4 b = ptx::load_shared_16(stage.data() + 16);
      using ptx::uniform;
      const WorkTile work_tile{
          {uniform(a.x), uniform(a.y), uniform(a.z)}, uniform(b.x), uniform(b.y), uniform(b.z)};
      stage.release();
      if (work_tile.tile < 0) return;
      visit(work_tile);
    }
  }

 private:
  Entries entries_;
};

// There are `parts` work tiles for each block of a `TileGrid`. Tile numbers fall as the work index
// rises, so that under a causal mask a document's heaviest work tiles start first.
template <typename Numbering>
class TileScheduler {
 public:
  // Enqueues a memset that clears `counter`.
  TileScheduler(const AttentionParams& params, const CudaDevice& device, Numbering numbering,
                int parts, void* counter)
      : numbering_(numbering),
        grid_(params, numbering),
        parts_(parts),
        counter_(static_cast<uint32_t*>(counter)) {
    if (grid_.blocks * parts > INT32_MAX - 2 * device.multiprocessors) {
      throw std::length_error("too many documents times heads");
    }
    num_work_tiles_ = grid_.blocks * parts;
    check(cudaMemsetAsync(counter, 0, sizeof *counter_, static_cast<cudaStream_t>(device.stream)),
          "clear the tile scheduler's counter");
  }

  int blocks(const CudaDevice& device) const {
    return std::min(num_work_tiles_, device.multiprocessors);
  }

  // The producer's loop. `load(work_tile)` pushes it to the queue and issues its loads, unless it
  // has nothing to do.
  template <typename Queue, typename Load>
  PACKATTN_DEVICE void run(const AttentionParams& params, Queue& work_queue, Load load) const {
    bool prefetch = false;
    for (int work_index = blockIdx.x; work_index < num_work_tiles_;) {
      uint32_t fetched = 0;
      ptx::atomic_increment(counter_, fetched, prefetch && ptx::lane() == 0);
      const WorkTile work_tile = work_tile_at(params, work_index);
      load(work_tile);
      ptx::atomic_increment(counter_, fetched, !prefetch && ptx::lane() == 0);
      work_index = gridDim.x + ptx::uniform(fetched);
      prefetch = work_tile.segment.length < kShortDocument;
    }
    work_queue.push({{}, -1});
  }

 private:
  // After a short document the atomic's latency matters, so the next index is fetched a work tile
  // ahead. After a long one, that would keep a heavy work tile from a block that is idle.
  static constexpr int kShortDocument = 256;

  PACKATTN_DEVICE WorkTile work_tile_at(const AttentionParams& params, int work_index) const {
    const int block = work_index / parts_;
    const SegmentTile found =
        find_tile(params, numbering_, grid_.tiles.value - 1 - grid_.tile_number(block));
    return {found.segment, found.tile, grid_.kv_head(block), work_index % parts_};
  }

  Numbering numbering_;
  TileGrid grid_;
  Divisor parts_;
  int num_work_tiles_;
  uint32_t* counter_;
};

}  // namespace packattn::sm90
