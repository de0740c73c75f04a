// Varlen tile scheduling: how a block that is not persistent finds its tile from cu_seqlens alone,
// with no table and no earlier launch.
//
// A numbering gives every segment the number of its first tile. That number depends only on the
// segment's index and offset, never falls from one segment to the next, and leaves each segment
// enough numbers for its tiles. So the host can size the grid from shapes alone, and a block can
// search for the segment that owns its number. A block whose number has no tile exits.
#pragma once

#include "common/segment.cuh"

namespace packattn {

// Numbers the tiles of every segment. A tile has `kTile` rows, and a token `rows_per_token`. Each
// segment leaves at most one number unused.
template <int kTile>
struct TileNumbering {
  int rows_per_token;

  __host__ PACKATTN_DEVICE int operator()(int offset, int segment) const {
    return static_cast<uint32_t>(offset * rows_per_token) / kTile + segment;
  }
};

// Numbers tiles of `kTile` tokens, but leaves enough numbers only to segments of at least `kLong`
// tokens. A pack of many short documents then starts few blocks.
template <int kTile, int kLong>
struct LongTileNumbering {
  __host__ PACKATTN_DEVICE int operator()(uint32_t offset, int /*segment*/) const {
    return offset / kTile + offset / kLong;
  }
};

// One block for each tile number and KV head. Consecutive blocks take up to four adjacent heads of
// one tile. That reads whole kilobytes of a token at a time, yet keeps a long document's K and V in
// L2 from one tile to the next.
struct TileGrid {
  Divisor tiles;
  int adjacent_heads_log2;
  int64_t blocks;

  template <typename Numbering>
  TileGrid(const AttentionParams& params, Numbering numbering)
      : tiles(numbering(params.tokens, params.num_segments) + 1),
        adjacent_heads_log2(params.kv_heads % 4 == 0 ? 2 : params.kv_heads % 2 == 0),
        blocks(int64_t{tiles.value} * params.kv_heads) {}

  PACKATTN_DEVICE int tile_number(int block) const {
    return (block >> adjacent_heads_log2) % tiles;
  }

  PACKATTN_DEVICE int kv_head(int block) const {
    const int first = (block >> adjacent_heads_log2) / tiles << adjacent_heads_log2;
    return first + (block & ((1 << adjacent_heads_log2) - 1));
  }
};

struct SegmentTile {
  Segment segment;
  int tile;  // counted from the start of the segment; may lie past its end
};

// The last index up to `last` that is `reached`, or 0. It is a 32-way search, called by whole
// warps, so 1,000 documents take two dependent loads. Those hit L1 after the first search on a
// multiprocessor, because cp.async and TMA bypass L1.
template <typename Reached>
PACKATTN_DEVICE int search(int last, Reached reached) {
  int index = 0;
  for (int step = 1 << (31 - __clz(last | 1)) / 5 * 5; step > 0; step >>= 5) {
    const uint32_t probe = index + ptx::lane() * uint32_t(step);
    index += max(__popc(ptx::ballot(probe <= last && reached(probe))) - 1, 0) * step;
  }
  return index;
}

template <typename Numbering>
PACKATTN_DEVICE SegmentTile find_tile(const AttentionParams& params, Numbering numbering,
                                      int tile_number) {
  const int index = search(params.num_segments, [&](int i) {
    return numbering(read_offset(params, i), i) <= tile_number;
  });
  const Segment segment = read_segment(params, index);
  const int tile = tile_number - numbering(segment.offset, index);
  const bool is_owned = tile >= 0;  // unless the first offset is not 0
  return {{ptx::uniform(segment.offset), ptx::uniform(is_owned ? segment.length : 0),
           ptx::uniform(is_owned ? segment.capacity : 0)},
          ptx::uniform(max(tile, 0))};
}

}  // namespace packattn
