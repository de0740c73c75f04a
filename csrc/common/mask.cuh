// Which keys a query sees, for ranges, pieces and elements. Indices count from the document's
// start.
//
//   left = 2, right = 0      key 0 1 2 3 4 5
//                        query 2 x x x . . .      For queries [2, 5):
//                        query 3 . x x x . .        keys_of_any is [0, 5)
//                        query 4 . . x x x .        keys_of_all is [2, 3)
#pragma once

#include "common/piece.cuh"
#include "common/range.cuh"

namespace packattn {

struct Mask {
  int length, left, right;

  PACKATTN_DEVICE Mask(const Problem& problem, int document_length)
      : length(document_length), left(problem.window_left), right(problem.window_right) {}

  PACKATTN_DEVICE Range keys_of_any(Range queries) const {
    if (queries.empty()) return {0, 0};
    return {max(queries.begin - left, 0), min(queries.end + right, length)};
  }

  PACKATTN_DEVICE Range keys_of_all(Range queries) const {
    if (queries.empty()) return {0, 0};
    return {max(queries.end - 1 - left, 0), min(queries.begin + 1 + right, length)};
  }

  PACKATTN_DEVICE Range queries_of_any(Range keys) const {
    return {max(keys.begin - right, 0), min(keys.end + left, length)};
  }

  // Nobody sees a key past the document's end.
  PACKATTN_DEVICE Range queries_of_all(Range keys) const {
    const int end = keys.end > length ? 0 : min(keys.begin + 1 + left, length);
    return {clamp(keys.end - 1 - right, 0, length), end};
  }
};

// The pieces of `tile` that hold any of `keys`, counted from the tile's start.
PACKATTN_DEVICE Range pieces_holding(Range keys, Range tile) {
  const Range common = keys & tile;
  if (common.empty()) return {0, 0};
  return {(common.begin - tile.begin) >> 4, (common.end - tile.begin + kPiece - 1) >> 4};
}

// The mask for a lane's two rows of the 16 query rows from `first_row` on.
class RowMask {
 public:
  PACKATTN_DEVICE RowMask(const Mask& mask, const Divisor& group, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = (first_row + Piece::row(half)) / group;
      const Range keys = mask.keys_of_all(range_from(token, 1));
      begin_[half] = keys.begin - Piece::lane_column();
      size_[half] = max(keys.end - keys.begin, 0);
    }
  }

  // Overwrites the hidden elements, whatever they held, of the piece that starts at `first_key`.
  PACKATTN_DEVICE void apply(Piece& piece, int first_key, float hidden) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const uint32_t distance = first_key - begin_[Piece::half(e)] + Piece::column_step(e);
      if (distance >= size_[Piece::half(e)]) piece.x[e] = hidden;
    }
  }

 private:
  int begin_[2];
  uint32_t size_[2];
};

}  // namespace packattn
