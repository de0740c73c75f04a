// The causal or sliding-window mask, as ranges of tokens counted from the document's start. A
// kernel visits the KV range of its queries, and applies the mask only outside the unmasked part.
//
//   left = 2, right = 0      key 0 1 2 3 4 5
//                        query 2 x x x . . .      For queries [2, 5):
//                        query 3 . x x x . .        kv_range is [0, 5)
//                        query 4 . . x x x .        unmasked_kv_range is [2, 3)
#pragma once

#include "common/range.cuh"

namespace packattn {

struct Mask {
  int length, left, right;

  PACKATTN_DEVICE Mask(const AttentionParams& params, int document_length)
      : length(document_length), left(params.window_left), right(params.window_right) {}

  // The keys that any of `queries` sees.
  PACKATTN_DEVICE Range kv_range(Range queries) const {
    if (queries.empty()) return {0, 0};
    return {max(queries.begin - left, 0), min(queries.end + right, length)};
  }

  // The keys that all of `queries` see.
  PACKATTN_DEVICE Range unmasked_kv_range(Range queries) const {
    if (queries.empty()) return {0, 0};
    return {max(queries.end - 1 - left, 0), min(queries.begin + 1 + right, length)};
  }

  // Whether all that `queries` see lies in one block of keys.
  template <int kBlock>
  PACKATTN_DEVICE bool sees_one_block(Range queries) const {
    const Range keys = kv_range(queries);
    return keys.end <= (keys.begin & -kBlock) + kBlock;
  }

  // The queries that see any of `keys`.
  PACKATTN_DEVICE Range q_range(Range keys) const {
    return {max(keys.begin - right, 0), min(keys.end + left, length)};
  }

  // The queries that see all of `keys`: none, if the keys run past the document's end.
  PACKATTN_DEVICE Range unmasked_q_range(Range keys) const {
    const int end = keys.end > length ? 0 : min(keys.begin + 1 + left, length);
    return {clamp(keys.end - 1 - right, 0, length), end};
  }
};

}  // namespace packattn
