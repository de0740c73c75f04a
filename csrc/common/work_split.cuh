// How a document and KV head divide into work tiles. That depends on the document's length, the
// head counts and the mask, and never on the rest of the pack.
//
// The Q tiles are cut into chunks, from the document's end. A chunk has a dK/dV work tile for each
// block of keys that it sees, and then a query work tile for each pair of its Q tiles:
//
//               keys 0  1  2  3    queries
//   chunk 1          6  7          8  9       A causal document of four blocks. The numbers are
//   chunk 0          0  1  2  3    4  5       the order in which its work tiles start.
//
// So work tiles that start together read the same queries, and share them through L2. With a single
// chunk, the first keys of a model with few KV heads would keep one SM busy long after the others.
#pragma once

#include "common/mask.cuh"
#include "common/segment.cuh"
#include "ptx/memory.cuh"

namespace packattn {

// Every Q tile has room for this many rows. It is also the number of keys that are stored together.
constexpr int kTileRows = 64;

// How the query rows of a KV head fill Q tiles. A row is one token and one of the packed heads.
struct QTiling {
  Divisor packed_heads;
  Divisor tile_rows;  // those in use
  int head_sets;      // each has tiles of its own

  // The tiles that hold any row of these tokens, and the reverse.
  __host__ PACKATTN_DEVICE Range tiles_of(Range tokens) const {
    return {tokens.begin * packed_heads.value / tile_rows,
            ceil_div(tokens.end * packed_heads.value, tile_rows)};
  }
  PACKATTN_DEVICE Range tokens_of(Range tiles, int length) const {
    return {tiles.begin * tile_rows.value / packed_heads,
            min(ceil_div(tiles.end * tile_rows.value, packed_heads), length)};
  }
};

// Each is a bit, so that an int can hold a set of them.
enum WorkKind { kNoWork = 0, kDkvWork = 1, kQueryWork = 2, kPaddingWork = 4 };

struct WorkTile {
  static constexpr uint32_t kBytes = 32;

  int offset, length;  // of the document
  int kv_head;
  int kind;
  Range range;  // Q tiles, or tokens of padding
  int index;    // the first key, or the head set of a query work tile
  int chunk;

  PACKATTN_DEVICE Segment document() const { return {offset, length, length}; }

  // To shared memory by one thread, and back by whole warps.
  PACKATTN_DEVICE void store(uint32_t address) const {
    ptx::store_shared_16(address, make_uint4(offset, length, kv_head, kind));
    ptx::store_shared_16(address + 16, make_uint4(range.begin, range.end, index, chunk));
  }
  static PACKATTN_DEVICE WorkTile load(uint32_t address) {
    const uint4 a = ptx::load_shared_16(address), b = ptx::load_shared_16(address + 16);
    return WorkTile{int(a.x), int(a.y), int(a.z), int(a.w), {int(b.x), int(b.y)},
                    int(b.z), int(b.w)}
        .uniform();
  }

  PACKATTN_DEVICE WorkTile uniform() const {
    using ptx::uniform;
    return {uniform(offset),
            uniform(length),
            uniform(kv_head),
            uniform(kind),
            {uniform(range.begin), uniform(range.end)},
            uniform(index),
            uniform(chunk)};
  }
};

struct Chunks {
  uint32_t tiles, size;  // the Q tiles of the document, and of every chunk but the last

  PACKATTN_DEVICE Range operator[](int chunk) const {
    const int end = tiles - chunk * size;
    return {max(end - int(size), 0), end};
  }
  PACKATTN_DEVICE int containing(int tile) const { return (tiles - 1 - tile) / size; }
};

// The work tiles of one launch.
struct WorkSplit {
  static constexpr int kQueryTiles = 2;       // in a query work tile
  static constexpr int kPaddingTokens = 128;  // in a padding work tile

  QTiling q;
  int max_chunks = 1;
  Divisor min_chunk_tiles{};
  Divisor block_n{};  // the keys of a dK/dV work tile
  // The lengths of document that get each kind. Where a document has both, a Q tile that sees the
  // keys of only one dK/dV work tile is called local, and is left to that one.
  Range dkv_lengths{}, query_lengths{};
  bool pads = false;

  PACKATTN_DEVICE Chunks chunks(int length) const {
    const int tiles = q.tiles_of({0, length}).end;
    const uint32_t count = clamp(tiles / min_chunk_tiles, 1, max_chunks);
    return {uint32_t(tiles), (tiles + count - 1) / count};
  }

  PACKATTN_DEVICE int kinds(const Segment& segment) const {
    const bool has_dkv = dkv_lengths.contains(segment.length);
    const bool is_local = has_dkv && segment.length <= block_n.value;
    return has_dkv * kDkvWork | (query_lengths.contains(segment.length) && !is_local) * kQueryWork |
           (pads && segment.capacity > segment.length) * kPaddingWork;
  }

  // About how many GEMMs of 64 x 64 scores the heaviest work tile of these kinds has.
  PACKATTN_DEVICE float heaviest(int length, int kinds) const {
    if (kinds & kDkvWork) {
      return 4.0f * chunks(length).size * (q.head_sets * block_n.value / kTileRows);
    }
    return kinds & kQueryWork ? 3.0f * kQueryTiles / kTileRows * length : 0;
  }

  PACKATTN_DEVICE int count(const AttentionParams& params, const Segment& segment,
                            int kinds) const {
    int left = INT32_MAX;
    at(params, segment, kinds, left);
    return INT32_MAX - left;
  }

  // The work tile that has `index` others of these kinds before it, without its KV head. If there
  // is none, `index` falls by how many there are.
  PACKATTN_DEVICE WorkTile at(const AttentionParams& params, const Segment& segment, int kinds,
                              int& index) const {
    const auto [offset, length, capacity] = segment;
    const Mask mask(params, length);
    const Chunks all = chunks(length);
    const int local_tokens = dkv_lengths.contains(length) ? max(block_n.value - mask.right, 0) : 0;
    const int first_query_tile =
        kinds & kQueryWork ? q.tiles_of({local_tokens, 0}).begin : all.tiles;
    const auto pairs_from = [&](int tile) {
      return (all.tiles - max(tile, first_query_tile) + kQueryTiles - 1) / kQueryTiles;
    };
    int pair = 0;
#pragma unroll 1
    for (int chunk = 0; all[chunk].end > 0; ++chunk) {
      const Range keys = mask.kv_range(q.tokens_of(all[chunk], length));
      const int first_block = keys.begin / block_n;
      const int blocks = kinds & kDkvWork ? ceil_div(keys.end, block_n) - first_block : 0;
      if (index < blocks) {
        const int key = (first_block + index) * block_n.value;
        const Range tiles = q.tiles_of(mask.q_range(range_from(key, block_n.value)));
        return {offset, length, 0, kDkvWork, tiles & all[chunk], key, chunk};
      }
      index -= blocks;
      const int pairs = pairs_from(all[chunk].begin) - pair;
      if (index < pairs * q.head_sets) {
        const int later = uint32_t(index) / q.head_sets;
        const int end = all.tiles - (pair + later) * kQueryTiles;
        const Range tiles{max(end - kQueryTiles, first_query_tile), end};
        return {offset, length, 0, kQueryWork, tiles, index - later * q.head_sets, chunk};
      }
      index -= pairs * q.head_sets, pair += pairs;
    }
    const uint32_t padding = kinds & kPaddingWork ? capacity - length : 0;
    const int runs = (padding + kPaddingTokens - 1) / kPaddingTokens;
    if (index >= runs) return index -= runs, WorkTile{};
    const int first = length + index * kPaddingTokens;
    return {offset, length, 0, kPaddingWork, {first, min(first + kPaddingTokens, capacity)}};
  }

  // A bound on the work tiles of one KV head, from shapes alone.
  int64_t most_work_tiles(const AttentionParams& params) const {
    const int64_t segments = params.num_segments + 1, tiles = q.tiles_of({0, params.tokens}).end;
    const int64_t blocks = params.tokens / block_n.value + segments;
    return (dkv_lengths.empty() ? 0 : blocks * max_chunks) +
           (query_lengths.empty() ? 0 : (tiles / kQueryTiles + segments) * q.head_sets) +
           (pads ? params.tokens / kPaddingTokens + segments : 0);
  }
};

constexpr Range kEveryLength{1, INT32_MAX};

}  // namespace packattn
