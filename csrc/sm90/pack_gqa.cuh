// Pack GQA: query heads that share a KV head also share a tile, so that short documents fill it.
#pragma once

#include "common/fragment.cuh"

namespace packattn::sm90 {

// Every Q tile and KV tile in shared memory has the 64 rows of one wgmma.
constexpr int kTileRows = 64, kTileFrags = kTileRows / kFragSize;

// A head set is the query heads that are packed into one tile. Its size must divide both the group
// and the tile's rows, so it is the largest power of two that does: a group of six makes three head
// sets of two.
struct PackGqa {
  int log2 = 0;   // of the packed heads in a head set
  int head_sets;  // in a group

  explicit PackGqa(int group) : head_sets(group) {
    for (; head_sets % 2 == 0 && packed_heads() < kTileRows; head_sets /= 2) ++log2;
  }

  __host__ PACKATTN_DEVICE int packed_heads() const { return 1 << log2; }
  __host__ PACKATTN_DEVICE int tile_tokens() const { return kTileRows >> log2; }
  PACKATTN_DEVICE int first_head(int kv_head, int head_set) const {
    return (kv_head * head_sets + head_set) << log2;
  }
};

}  // namespace packattn::sm90
