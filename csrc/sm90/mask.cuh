// Applies the mask to a warpgroup's tile of scores, and masks the zero-filled rows of a tile.
#pragma once

#include "common/mask.cuh"
#include "sm90/tile_coords.cuh"

namespace packattn::sm90 {

// Whether there are `count` keys, and all of `queries` see all of them.
PACKATTN_DEVICE bool is_unmasked(const Mask& mask, Range queries, Range keys, int count) {
  return keys.end - keys.begin == count && mask.unmasked_kv_range(queries).contains(keys);
}

// Overwrites the masked elements, NaN included, of the scores of tile `rows` against tile
// `columns`. A narrow step has only the last of the columns. `partners` maps a token of `rows` to
// the tokens that it may attend with: its KV range or its Q range.
template <int kFrags, typename Partners>
PACKATTN_DEVICE void apply_mask(AccFragment (&scores)[kFrags], const TileCoords& rows,
                                const TileCoords& columns, Partners partners, float masked_value) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row() + AccFragment::row(half), heads = columns.gqa.packed_heads;
    const Range visible = partners(range_from(rows.token(row), 1)) & columns.tokens;
    const uint32_t size = rows.contains(row) ? max(visible.end - visible.begin, 0) * heads : 0;
    const int end = kFrags * kFragSize - (kTileRows - columns.gqa.tile_rows);
    const int first = end - (columns.tokens.end - visible.begin) * heads;
    const int start = AccFragment::lane_column() - first;
#pragma unroll
    for (int n = 0; n < kFrags; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const uint32_t distance = start + n * kFragSize + AccFragment::column_step(e);
        if (AccFragment::half(e) == half && distance >= size) scores[n].x[e] = masked_value;
      }
    }
  }
}

// For S, which has a query in each row.
template <int kFrags>
PACKATTN_DEVICE void apply_mask_to_keys(AccFragment (&scores)[kFrags], const Mask& mask,
                                        const TileCoords& queries, Range keys, float masked_value) {
  if (is_unmasked(mask, queries.tokens, keys, kFrags * kFragSize)) return;
  const auto partners = [&](Range query) { return mask.kv_range(query); };
  apply_mask(scores, queries, TileCoords{keys}, partners, masked_value);
}

// For S^T, which has a key in each row. The columns of zero-filled queries, and the gap, may be
// left unmasked.
template <int kFrags>
PACKATTN_DEVICE void apply_mask_to_queries(AccFragment (&scores)[kFrags], const Mask& mask,
                                           const TileCoords& queries, Range keys,
                                           float masked_value) {
  if (is_unmasked(mask, queries.tokens, keys, kTileRows)) return;
  const auto partners = [&](Range key) { return mask.q_range(key); };
  apply_mask(scores, TileCoords{keys}, queries, partners, masked_value);
}

}  // namespace packattn::sm90
