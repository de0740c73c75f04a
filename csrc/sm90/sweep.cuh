// Two boxes of queries, one for each worker, and the tiles of keys that pass by both.
#pragma once

#include "sm90/box.cuh"

namespace packattn::sm90 {

struct Sweep {
  Range first, second;  // tokens; adjacent, unless one is empty
  Range keys;

  PACKATTN_DEVICE Sweep(const Mask& mask, Range first_tokens, Range second_tokens)
      : first(first_tokens),
        second(second_tokens),
        keys(mask.keys_of_any(
            {(first.empty() ? second : first).begin, (second.empty() ? first : second).end})) {}

  PACKATTN_DEVICE Range tokens(int seat) const { return seat ? second : first; }

  PACKATTN_DEVICE int key_tiles() const { return tiles_before(keys.end); }
  PACKATTN_DEVICE Range key_tile(int tile) const {
    const int begin = keys.begin + tile * kTileRows;
    return {begin, min(begin + kTileRows, keys.end)};
  }

  // Never empty unless the seat is, because a query sees itself.
  PACKATTN_DEVICE Range key_tiles_of(const Mask& mask, int seat) const {
    if (tokens(seat).empty()) return {0, 0};
    const Range seen = mask.keys_of_any(tokens(seat));
    return {tiles_before(seen.begin + 1) - 1, tiles_before(seen.end)};
  }

 private:
  PACKATTN_DEVICE int tiles_before(int key) const {
    return static_cast<uint32_t>(key - keys.begin + kTileRows - 1) / kTileRows;
  }
};

}  // namespace packattn::sm90
