// Which tokens and heads the 64 rows of a tile stand for, and which of their pairs are hidden.
//
// A document is cut from its start, so only its last box is short. A short box lies at the bottom
// of its tile, under rows of zeros, because that is where TMA can put it (source.cuh).
//
//   tokens [32, 35), two heads      row    0 ... 57   58  59  60  61  62  63
//                                   token    zeros    32  32  33  33  34  34
//                                   head               0   1   0   1   0   1
#pragma once

#include "common/mask.cuh"

namespace packattn::sm90 {

constexpr int kTileRows = 64, kTilePieces = kTileRows / kPiece;

// A box of at most this many rows takes a narrow step, which leaves out the top half of its tile.
constexpr int kNarrowRows = kTileRows / 2, kNarrowPieces = kNarrowRows / kPiece;

// The query heads of a key head share tiles in bundles. A bundle must divide both the group and a
// tile, so it is the largest power of two that does: six heads make three bundles of two.
struct Fold {
  int log2 = 0;  // of the heads in a bundle
  int bundles;   // in a group

  explicit Fold(int group) : bundles(group) {
    for (; bundles % 2 == 0 && heads() < kTileRows; bundles /= 2) ++log2;
  }

  __host__ PACKATTN_DEVICE int heads() const { return 1 << log2; }
  __host__ PACKATTN_DEVICE int tile_tokens() const { return kTileRows >> log2; }
  PACKATTN_DEVICE int first_head(int kv_head, int bundle) const {
    return (kv_head * bundles + bundle) << log2;
  }
};

// The first of the 16 rows that this warp has in its warpgroup's accumulators.
PACKATTN_DEVICE int warp_row() { return threadIdx.x / 32 % 4 * kPiece; }

struct Box {
  Range tokens;  // counted from the document's start
  int first_head;
  int fold_log2;  // 0 for keys

  PACKATTN_DEVICE int rows() const { return (tokens.end - tokens.begin) << fold_log2; }
  PACKATTN_DEVICE bool is_narrow() const { return rows() <= kNarrowRows; }
  PACKATTN_DEVICE bool holds(int row) const { return row >= kTileRows - rows(); }
  PACKATTN_DEVICE int token(int row) const { return tokens.end + ((row - kTileRows) >> fold_log2); }
  PACKATTN_DEVICE int head(int row) const { return first_head + (row & ((1 << fold_log2) - 1)); }

  // A row's index in a [heads, tokens] tensor, for a document that starts at `offset`.
  PACKATTN_DEVICE int lse_index(const Problem& problem, int offset, int row) const {
    return head(row) * problem.tokens + offset + token(row);
  }
};

// Whether `keys` are `count` in number, and all of `queries` see all of them.
PACKATTN_DEVICE bool is_plain(const Mask& mask, Range queries, Range keys, int count) {
  return keys.end - keys.begin == count && mask.keys_of_all(queries).holds(keys);
}

// Overwrites the hidden elements of a product of two boxes, whatever they held. Its columns are the
// last rows of `columns`, and `partners` maps tokens of `rows` to the tokens that they pair with.
template <int kPieces, typename Partners>
PACKATTN_DEVICE void hide(Piece (&product)[kPieces], const Box& rows, const Box& columns,
                          Partners partners, float hidden) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_row() + Piece::row(half), fold = 1 << columns.fold_log2;
    const Range seen = partners(range_from(rows.token(row), 1)) & columns.tokens;
    const uint32_t size = rows.holds(row) ? max(seen.end - seen.begin, 0) * fold : 0;
    const int first = (seen.begin - columns.tokens.end) * fold + kPieces * kPiece;
    const int start = Piece::lane_column() - first;
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const uint32_t distance = start + n * kPiece + Piece::column_step(e);
        if (Piece::half(e) == half && distance >= size) product[n].x[e] = hidden;
      }
    }
  }
}

// For a product with a query in each row.
template <int kPieces>
PACKATTN_DEVICE void hide_keys(Piece (&product)[kPieces], const Mask& mask, const Box& queries,
                               Range keys, float hidden) {
  if (is_plain(mask, queries.tokens, keys, kPieces * kPiece)) return;
  const auto partners = [&](Range query) { return mask.keys_of_any(query); };
  hide(product, queries, Box{keys}, partners, hidden);
}

// For a product with a key in each row. Columns of zeros may be left as they are.
template <int kPieces>
PACKATTN_DEVICE void hide_queries(Piece (&product)[kPieces], const Mask& mask, const Box& queries,
                                  Range keys, float hidden) {
  if (is_plain(mask, queries.tokens, keys, kTileRows)) return;
  const auto partners = [&](Range key) { return mask.queries_of_any(key); };
  hide(product, Box{keys}, queries, partners, hidden);
}

}  // namespace packattn::sm90
