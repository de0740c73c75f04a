// The order in which persistent blocks take their work tiles. The host does not know the lengths,
// so the preprocess kernel sorts the segments, heaviest first, and counts the work tiles of each.
// A block then draws tickets from an atomic counter, and every ticket but its last has a work tile.
//
// A document runs one KV head after another, so that what is in flight fits in L2. But the launch
// should also end on small work tiles, and there are two ways to that. No bit depends on either.
//   waiting   A document's query work tiles are sorted apart from its dK/dV work tiles. They read
//             its tensors again, so only the documents at the end wait, which are still in L2.
//   turns     The KV heads take turns, so the last one's heaviest work tile does not start late.
// A pack of only a few waves trades more of its DRAM traffic for balance.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "common/arena.h"
#include "common/tile_scheduler.cuh"
#include "common/work_split.cuh"
#include "ptx/counter.cuh"

namespace packattn {

// Some kinds of work tile, of one segment.
struct alignas(16) PlanEntry {
  Segment segment;
  int kinds;
};

class Plan {
 public:
  Plan() = default;

  // `slots` is how many blocks the GPU holds at once.
  Plan(const AttentionParams& params, const WorkSplit& work_split, int slots, Arena& arena)
      : split(work_split), kv_heads_(params.kv_heads) {
    const int64_t tickets = split.most_work_tiles(params) * params.kv_heads;
    if (tickets > INT32_MAX - 2 * slots) throw std::length_error("too many documents times heads");
    most_tickets_ = tickets;
    blocks = std::min(most_tickets_, slots);
    const int64_t keys = int64_t{params.tokens} * params.kv_heads * split.max_chunks;
    few_waves = keys <= int64_t{kFewWaves} * slots * split.block_n.value;
    const bool has_chunks = split.max_chunks > 1;
    takes_turns_ = few_waves && (has_chunks || split.dkv_lengths.empty());
    const int64_t token_bytes =
        4 * kElementBytes * int64_t{params.heads + params.kv_heads} * params.head_dim;
    waiting_tokens = few_waves && has_chunks ? params.tokens : kCacheBytes / token_bytes;
    const bool can_wait = !split.dkv_lengths.empty() && !split.query_lengths.empty();
    size = (params.num_segments + 1) * (can_wait ? 2 : 1);
    counter = arena.take<uint32_t>(1);
    starts = arena.take<int>(size + 1);
    entries = arena.take<PlanEntry>(size);
  }

  WorkSplit split;
  int blocks = 0;
  bool few_waves = false;  // if so, long documents wait too
  int waiting_tokens = 0;  // in the short documents that wait
  int size = 0;            // of `entries`
  uint32_t* counter = nullptr;
  int* starts = nullptr;  // of each entry: the work tiles of one KV head in the entries before it
  PlanEntry* entries = nullptr;

  // A block's first ticket is its index. If `predicate`, this draws another, for the whole warp.
  // The warp does not stall until it calls `ticket(drawn)`.
  PACKATTN_DEVICE void draw(uint32_t& drawn, bool predicate = true) const {
    ptx::atomic_increment(counter, drawn, predicate && ptx::lane() == 0);
  }
  static PACKATTN_DEVICE int ticket(uint32_t drawn) { return gridDim.x + ptx::uniform(drawn); }

  // Called by whole warps. Past the last ticket, the kind is `kNoWork`.
  PACKATTN_DEVICE WorkTile find(const AttentionParams& params, int ticket) const {
    const int turn = ticket / kv_heads_;
    // `uniform` keeps the search's first step from being hoisted, into a register that a mainloop
    // needs.
    const int entry = search(ptx::uniform(size), [&](int i) { return __ldg(starts + i) <= turn; });
    if (entry == size || ticket >= most_tickets_) return {};
    const int start = __ldg(starts + entry);
    const uint32_t count = __ldg(starts + entry + 1) - start;
    const uint32_t place = ticket - start * kv_heads_.value;
    const int4 found = __ldg(reinterpret_cast<const int4*>(entries + entry));
    // Only offsets that fall, and so are about to be refused, can overflow the starts.
    if (turn < start || turn - start >= count) return {};
    const int kv_head = takes_turns_ ? ticket % kv_heads_ : place / count;
    int index = takes_turns_ ? turn - start : place - kv_head * count;
    WorkTile work_tile = split.at(params, {found.x, found.y, found.z}, found.w, index);
    work_tile.kv_head = kv_head;
    return work_tile.uniform();
  }

 private:
  static constexpr int kFewWaves = 3, kCacheBytes = 24 << 20;

  Divisor kv_heads_;
  int most_tickets_ = 0;
  bool takes_turns_ = false;
};

}  // namespace packattn
