// A step of the backward: 64 query rows against 64 or 128 keys, and which of its pieces to compute.
#pragma once

#include "common/mask.cuh"
#include "common/statistics.cuh"
#include "sm80/matmul.cuh"

namespace packattn::sm80 {

constexpr int kStepPieces = 4, kStep = kStepPieces * kPiece;

// The key pieces, among four, that one row piece sees. They are always adjacent.
struct Seen {
  int first, count;
  uint32_t masked;  // bit n: piece `first + n` is seen only in part

  PACKATTN_DEVICE bool is_plain() const { return count == kStepPieces && masked == 0; }
};

// Bit 8m + n stands for row piece m and key piece n. Each lane judges one, and two votes tell all.
template <int kKeyPieces>
struct PieceMap {
  static constexpr uint32_t kRow = (1u << kKeyPieces) - 1, kAll = kRow * 0x01010101u;

  uint32_t seen, masked;

  template <int kDim>
  static PACKATTN_DEVICE PieceMap of(const Mask& mask, const SlotRows<kDim>& rows, int first_row,
                                     int first_key) {
    const Range tokens = rows.tokens(range_from(first_row + ptx::lane() / 8 * kPiece, kPiece));
    const Range keys = range_from(first_key + ptx::lane() % 8 * kPiece, kPiece);
    return {ptx::ballot(!(mask.keys_of_any(tokens) & keys).empty()) & kAll,
            ptx::ballot(!mask.keys_of_all(tokens).holds(keys))};
  }

  // Row piece `m` against the four key pieces from `n` on.
  PACKATTN_DEVICE Seen row(int m, int n = 0) const {
    const uint32_t bits = seen >> (8 * m + n) & 15;
    const int first = __popc((bits - 1) & ~bits & 7);
    return {first, __popc(bits), (masked >> (8 * m + n) & bits) >> first};
  }
};

// A row piece is local if it sees only the keys of one tile. One step then has all of its scores.
template <int kDim>
PACKATTN_DEVICE bool is_local(const Mask& mask, const SlotRows<kDim>& rows, Range query_rows,
                              Range keys) {
  return keys.holds(mask.keys_of_any(rows.tokens(query_rows)));
}

// The score that becomes a weight of 0.
PACKATTN_DEVICE float hidden_score(const Problem& problem) {
  return copysignf(INFINITY, -problem.scale_log2);
}

}  // namespace packattn::sm80
