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

  static PACKATTN_DEVICE Seen plain() { return {0, kStepPieces, 0}; }
};

// Bit 8m + n stands for row piece m and key piece n. Each lane judges one, and two votes tell all.
template <int kKeyPieces>
struct PieceMap {
  static constexpr uint32_t kRow = (1u << kKeyPieces) - 1, kAll = kRow * 0x01010101u;

  uint32_t seen, masked;

  template <int kDim>
  static PACKATTN_DEVICE PieceMap of(const Mask& mask, const SlotRows<kDim>& rows, int first_row,
                                     int first_key) {
    const uint32_t lane = ptx::lane();
    const Range own_rows = range_from(first_row + lane / 8 * kPiece, kPiece) & rows.document();
    const Range keys = range_from(first_key + lane % 8 * kPiece, kPiece);
    const bool is_seen = !(rows.of_tokens(mask.queries_of_any(keys)) & own_rows).empty();
    return {ptx::ballot(is_seen & (keys.begin < mask.length)) & kAll,
            ptx::ballot(!rows.of_tokens(mask.queries_of_all(keys)).holds(own_rows))};
  }

  static PACKATTN_DEVICE PieceMap plain() { return {kAll, 0}; }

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
