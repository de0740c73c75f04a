// The loop bounds of one work tile of the backward. The producer, the delta warps and the consumers
// all take them from here, so they cannot disagree. common/work_split.cuh makes the work tiles:
//
//   dK/dV   of 128 keys, in four GEMMs for each Q tile of its range, from the last to the first. A
//           fifth gives dQ if the Q tile is local, which means that it sees no other keys. If the
//           document uses dq_accum, the fifth always runs, and its result is added there.
//   query   dQ of two Q tiles, unless they are local, in three GEMMs.
#pragma once

#include "common/backward_workspace.cuh"
#include "sm90/kv_range.cuh"
#include "sm90/warp_roles.cuh"

namespace packattn::sm90 {

constexpr int kBlockN = kConsumers * kTileRows;
static_assert(WorkSplit::kQueryTiles == kConsumers);

struct BackwardWork : WorkTile {
  const PackGqa& gqa;
  Mask mask;
  bool has_stats, uses_dq_accum;

  PACKATTN_DEVICE TileCoords q_tile(Range tokens, int head_set) const {
    return {tokens, gqa.first_head(kv_head, head_set), gqa};
  }

  PACKATTN_DEVICE bool is_local(Range queries) const {
    return mask.sees_one_block<kBlockN>(queries);
  }

  // For a dK/dV work tile.

  PACKATTN_DEVICE Range keys(int consumer) const {
    const int first = index + consumer * kTileRows;
    return {first, min(first + kTileRows, length)};
  }

  PACKATTN_DEVICE bool sees(Range queries, int consumer) const {
    return !(mask.kv_range(queries) & keys(consumer)).empty();
  }

  PACKATTN_DEVICE int active_consumers() const {
    return sees({0, gqa.tokens_of(range.end - 1, length).end}, 1) ? 2 : 1;
  }

  template <typename Visit>
  PACKATTN_DEVICE void for_each_q_tile(Visit visit) const {
#pragma unroll 1
    for (int tile = range.end - 1; tile >= range.begin; --tile) {
#pragma unroll 1
      for (int head_set = 0; head_set < gqa.head_sets; ++head_set) {
        visit(q_tile(gqa.tokens_of(tile, length), head_set));
      }
    }
  }

  // For a query work tile.

  PACKATTN_DEVICE KvRange kv_range() const {
    return {mask, unless_local(range.begin), unless_local(range.begin + 1)};
  }

  // Calls `visit(queries)` for each consumer that has a Q tile.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_consumer(const KvRange& kv_range, Visit visit) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      if (!kv_range.tokens(consumer).empty()) visit(q_tile(kv_range.tokens(consumer), index));
    }
  }

 private:
  PACKATTN_DEVICE Range unless_local(int tile) const {
    const Range tokens = gqa.tokens_of(tile, length);
    return tile >= range.end || is_local(tokens) ? Range{0, 0} : tokens;
  }
};

}  // namespace packattn::sm90
