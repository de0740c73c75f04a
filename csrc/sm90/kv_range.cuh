// The KV range of two Q tiles, one for each consumer, divided into KV tiles. The producer loads
// every KV tile once, and each consumer skips those that its queries do not see.
#pragma once

#include "sm90/mask.cuh"

namespace packattn::sm90 {

struct KvRange {
  Range first, second;  // each consumer's query tokens; adjacent, unless one is empty
  Range keys;

  PACKATTN_DEVICE KvRange(const Mask& mask, Range first_tokens, Range second_tokens)
      : first(first_tokens),
        second(second_tokens),
        keys(mask.kv_range(
            {(first.empty() ? second : first).begin, (second.empty() ? first : second).end})) {}

  PACKATTN_DEVICE Range tokens(int consumer) const { return consumer ? second : first; }

  PACKATTN_DEVICE int num_tiles() const { return tiles_before(keys.end); }
  PACKATTN_DEVICE Range tile_keys(int tile) const {
    const int begin = keys.begin + tile * kTileRows;
    return {begin, min(begin + kTileRows, keys.end)};
  }

  // The KV tiles that one consumer sees. If it has any queries there is one, as a query sees
  // itself.
  PACKATTN_DEVICE Range tiles_of(const Mask& mask, int consumer) const {
    if (tokens(consumer).empty()) return {0, 0};
    const Range visible = mask.kv_range(tokens(consumer));
    return {tiles_before(visible.begin + 1) - 1, tiles_before(visible.end)};
  }

 private:
  PACKATTN_DEVICE int tiles_before(int key) const {
    return static_cast<uint32_t>(key - keys.begin + kTileRows - 1) / kTileRows;
  }
};

}  // namespace packattn::sm90
