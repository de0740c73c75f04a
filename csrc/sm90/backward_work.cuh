// The loop bounds of one work tile of the backward. The producer, the delta warps and the consumers
// all take them from here, so they cannot disagree.
//
// Every 128 tokens of a KV head have two work tiles:
//   kDkv   dK and dV of those tokens, in four GEMMs for each Q tile of their Q range. A fifth gives
//          dQ if the Q tile is local, which means that it sees no other keys. If the document uses
//          dq_accum, the fifth always runs, and its result is added there.
//   kDq    dQ of those tokens' Q tiles that are not local, two at a time, in three GEMMs.
#pragma once

#include "sm90/dq_accum.cuh"
#include "sm90/kv_range.cuh"
#include "sm90/tile_scheduler.cuh"

namespace packattn::sm90 {

constexpr int kBlockN = kConsumers * kTileRows;

enum BackwardPart { kDkv, kDq, kNumParts };

class BackwardWork {
 public:
  PACKATTN_DEVICE BackwardWork(const BackwardParams& params, const BackwardWorkspace& workspace,
                               PackGqa gqa, const WorkTile& work_tile)
      : mask(params, work_tile.segment.length),
        offset(work_tile.segment.offset),
        kv_head(work_tile.kv_head),
        uses_dq_accum(workspace.accumulates(work_tile.segment)),
        gqa_(gqa) {
    // The scheduler counts tiles down, and under a causal mask the first keys have the most work.
    const int tiles = static_cast<uint32_t>(work_tile.segment.length + kBlockN - 1) / kBlockN;
    const bool is_reversed = work_tile.part == kDkv && work_tile.tile < tiles;
    const int first = (is_reversed ? tiles - 1 - work_tile.tile : work_tile.tile) * kBlockN;
    tokens_ = {first, min(first + kBlockN, work_tile.segment.length)};
  }

  const Mask mask;
  const int offset, kv_head;
  const bool uses_dq_accum;

  // For a dK/dV work tile.

  PACKATTN_DEVICE bool has_dkv_work() const { return !tokens_.empty(); }
  PACKATTN_DEVICE int active_consumers() const {
    return tokens_.end - tokens_.begin > kTileRows ? 2 : 1;
  }

  PACKATTN_DEVICE Range keys(int consumer) const {
    const int first = tokens_.begin + consumer * kTileRows;
    return {first, min(first + kTileRows, tokens_.end)};
  }

  PACKATTN_DEVICE bool sees(Range queries, int consumer) const {
    return !(mask.kv_range(queries) & keys(consumer)).empty();
  }

  PACKATTN_DEVICE bool is_local(Range queries) const {
    return tokens_.contains(mask.kv_range(queries));
  }

  // Calls `visit(queries)` for each Q tile in the Q range of the work tile's keys.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_q_tile(Visit visit) const {
    const Range tokens = mask.q_range(tokens_);
    const int step = gqa_.tile_tokens();
#pragma unroll 1
    for (int token = tokens.begin & -step; token < tokens.end; token += step) {
#pragma unroll 1
      for (int head_set = 0; head_set < gqa_.head_sets; ++head_set) {
        visit(q_tile(q_tile_tokens(token), head_set));
      }
    }
  }

  // For a dQ work tile.

  PACKATTN_DEVICE bool has_dq_work() const {
    return !tokens_.empty() && !uses_dq_accum && !is_local(tokens_);
  }

  // Calls `visit(kv_range, head_set)` for each pair of Q tiles, unless both are local.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_kv_range(Visit visit) const {
    const int step = gqa_.tile_tokens();
#pragma unroll 1
    for (int token = tokens_.begin; token < tokens_.end; token += kConsumers * step) {
      const KvRange kv_range(mask, unless_local(token), unless_local(token + step));
      if (kv_range.keys.empty()) continue;
#pragma unroll 1
      for (int head_set = 0; head_set < gqa_.head_sets; ++head_set) visit(kv_range, head_set);
    }
  }

  // Calls `visit(queries)` for each consumer that has a Q tile in that pair.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_consumer(const KvRange& kv_range, int head_set, Visit visit) const {
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      if (!kv_range.tokens(consumer).empty()) visit(q_tile(kv_range.tokens(consumer), head_set));
    }
  }

  PACKATTN_DEVICE TileCoords q_tile(Range tokens, int head_set) const {
    return {tokens, gqa_.first_head(kv_head, head_set), gqa_.log2};
  }

 private:
  PACKATTN_DEVICE Range q_tile_tokens(int first) const {
    return {first, min(first + gqa_.tile_tokens(), mask.length)};
  }

  PACKATTN_DEVICE Range unless_local(int first) const {
    const Range tokens = q_tile_tokens(first);
    return tokens.empty() || is_local(tokens) ? Range{0, 0} : tokens;
  }

  const PackGqa gqa_;
  Range tokens_;
};

}  // namespace packattn::sm90
