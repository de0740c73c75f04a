// What both backward passes share. A step is 64 query rows against 64 or 128 keys, and it computes
// only the 16 x 16 fragments that the mask leaves visible.
#pragma once

#include "sm80/gemm.cuh"
#include "sm80/lse.cuh"
#include "sm80/mask.cuh"
#include "sm80/softmax.cuh"

namespace packattn::sm80 {

// The query rows of a step, and the keys of one warpgroup.
constexpr int kFragsM = 4, kBlockM = kFragsM * kFragSize;
constexpr int kFragsN = 4, kBlockN = kFragsN * kFragSize;
static_assert(kBlockM == kTileRows && kBlockN == kTileRows);
static_assert(kFragsM == kFragsN, "each of four warps copies 16 rows of Q, and 16 of K");

// Which of four key fragments one row fragment sees. They are always adjacent.
struct VisibleFrags {
  int first, count;
  uint32_t masked;  // bit n: fragment `first + n` needs the mask

  static PACKATTN_DEVICE VisibleFrags unmasked() { return {0, kFragsN, 0}; }
};

// Which fragments of a step's scores are visible, and which need the mask. Bit 8m + n stands for
// row fragment m and key fragment n. Each lane tests one, and two ballots collect the bits.
template <int kKeyFrags>
struct FragmentMap {
  static constexpr uint32_t kRow = (1u << kKeyFrags) - 1, kAll = kRow * 0x01010101u;

  uint32_t visible, masked;

  template <int kHeadDim>
  static PACKATTN_DEVICE FragmentMap of(const Mask& mask, const SegmentRows<kHeadDim>& rows,
                                        int first_row, int first_key) {
    const uint32_t lane = ptx::lane();
    const Range own_rows =
        range_from(first_row + lane / 8 * kFragSize, kFragSize) & rows.document();
    const Range keys = range_from(first_key + lane % 8 * kFragSize, kFragSize);
    const bool is_visible = !(rows.of_tokens(mask.q_range(keys)) & own_rows).empty();
    return {ptx::ballot(is_visible & (keys.begin < mask.length)) & kAll,
            ptx::ballot(!rows.of_tokens(mask.unmasked_q_range(keys)).contains(own_rows))};
  }

  static PACKATTN_DEVICE FragmentMap unmasked() { return {kAll, 0}; }

  // Row fragment `m` against the four key fragments from `n` on.
  PACKATTN_DEVICE VisibleFrags row(int m, int n = 0) const {
    const uint32_t bits = visible >> (8 * m + n) & 15;
    const int first = __popc((bits - 1) & ~bits & 7);
    return {first, __popc(bits), (masked >> (8 * m + n) & bits) >> first};
  }
};

// Query rows are local if they see the keys of only one work tile. One step has all their scores.
template <int kHeadDim>
PACKATTN_DEVICE bool is_local(const Mask& mask, const SegmentRows<kHeadDim>& rows, int first_row) {
  return mask.sees_one_block<kBlockN>(rows.tokens(range_from(first_row, kFragSize)));
}

// The score that gives a probability of 0, whatever the sign of the scale.
PACKATTN_DEVICE float masked_score(const AttentionParams& params) {
  return copysignf(INFINITY, -params.scale_log2);
}

}  // namespace packattn::sm80
