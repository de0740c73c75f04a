// Pack GQA: query heads that share a KV head also share a tile, so that short documents fill it.
#pragma once

#include <algorithm>

#include "common/fragment.cuh"
#include "common/work_split.cuh"

namespace packattn::sm90 {

// Every Q tile and KV tile in shared memory has the 64 rows of one wgmma.
constexpr int kTileFrags = kTileRows / kFragSize;

// A head set is the query heads that are packed into one tile, and its size divides the group. A
// tile holds whole tokens, so it may end in a gap: 9 tokens of 7 heads leave one row. The default
// describes a tile of keys.
struct PackGqa {
  int packed_heads = 1;
  int head_sets = 1;  // in a group
  int tile_tokens = kTileRows;
  int tile_rows = kTileRows;
  uint32_t reciprocal = 1 << 16;  // of packed_heads, rounded up, to 16 binary places

  // Weighs the gap in every tile against the half tile that a document wastes at its end.
  static PackGqa of(int group) {
    constexpr int kTypicalLength = 128;
    const auto cost = [](int heads) {
      const int tokens = kTileRows / heads;
      return (kTypicalLength + tokens / 2.0) / (tokens * heads);
    };
    int best = 1;
    for (int heads = 2; heads <= std::min(group, kTileRows); ++heads) {
      if (group % heads == 0 && cost(heads) < cost(best)) best = heads;
    }
    const int tokens = kTileRows / best;
    return {best, group / best, tokens, tokens * best, ((1u << 16) + best - 1) / best};
  }

  QTiling tiling() const { return {Divisor(packed_heads), Divisor(tile_rows), head_sets}; }

  PACKATTN_DEVICE int token_of(uint32_t row) const { return row * reciprocal >> 16; }
  PACKATTN_DEVICE int first_head(int kv_head, int head_set) const {
    return (kv_head * head_sets + head_set) * packed_heads;
  }
  PACKATTN_DEVICE Range tokens_of(int tile, int length) const {
    return {tile * tile_tokens, min((tile + 1) * tile_tokens, length)};
  }
};

}  // namespace packattn::sm90
