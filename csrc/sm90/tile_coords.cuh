// Tile coordinates: which tokens and heads the 64 rows of a tile stand for.
//
// A document is tiled from its start, so only its last tile is partial. A partial tile has its data
// in the last rows, after rows of zeros, because that is where TMA can put it (tma_load.cuh). Any
// gap (pack_gqa.cuh) comes after that.
//
//   tokens [32, 35), two packed heads      row    0 ... 57   58  59  60  61  62  63
//                                          token    zeros    32  32  33  33  34  34
//                                          head               0   1   0   1   0   1
#pragma once

#include "common/range.cuh"
#include "sm90/pack_gqa.cuh"

namespace packattn::sm90 {

// A tile with no real row before this one is narrow: its GEMMs leave out its first half.
constexpr int kNarrowRows = kTileRows / 2, kNarrowFrags = kNarrowRows / kFragSize;

// The first of the 16 rows that this warp has in its warpgroup's accumulators.
PACKATTN_DEVICE int warp_row() { return threadIdx.x / 32 % 4 * kFragSize; }

struct TileCoords {
  Range tokens;  // counted from the document's start
  int first_head;
  PackGqa gqa = {};

  PACKATTN_DEVICE int rows() const { return (tokens.end - tokens.begin) * gqa.packed_heads; }
  PACKATTN_DEVICE int first_row() const { return gqa.tile_rows - rows(); }
  PACKATTN_DEVICE bool is_narrow() const { return first_row() >= kNarrowRows; }
  PACKATTN_DEVICE bool contains(int row) const { return uint32_t(row - first_row()) < rows(); }
  PACKATTN_DEVICE int token(int row) const {
    return tokens.end - gqa.tile_tokens + gqa.token_of(row);
  }
  PACKATTN_DEVICE int head(int row) const {
    return first_head + row - gqa.token_of(row) * gqa.packed_heads;
  }

  // A row's index in a [heads, tokens] tensor, for a document that starts at `offset`.
  PACKATTN_DEVICE int lse_index(const AttentionParams& params, int offset, int row) const {
    return head(row) * params.tokens + offset + token(row);
  }
};

}  // namespace packattn::sm90
