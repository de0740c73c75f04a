// Applies the mask to fragments of scores.
#pragma once

#include "common/fragment.cuh"
#include "common/mask.cuh"

namespace packattn::sm80 {

// The key fragments of `tile` that contain any of `keys`, counted from the tile's start.
PACKATTN_DEVICE Range frags_covering(Range keys, Range tile) {
  const Range common = keys & tile;
  if (common.empty()) return {0, 0};
  return {(common.begin - tile.begin) >> 4, (common.end - tile.begin + kFragSize - 1) >> 4};
}

// The mask for a lane's two rows of the 16 query rows from `first_row` on.
class RowMask {
 public:
  PACKATTN_DEVICE RowMask(const Mask& mask, const Divisor& group, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = (first_row + AccFragment::row(half)) / group;
      const Range keys = mask.unmasked_kv_range(range_from(token, 1));
      begin_[half] = keys.begin - AccFragment::lane_column();
      size_[half] = max(keys.end - keys.begin, 0);
    }
  }

  // Overwrites the masked elements, NaN included, of the fragment that starts at `first_key`.
  PACKATTN_DEVICE void apply(AccFragment& frag, int first_key, float masked_value) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const uint32_t distance =
          first_key - begin_[AccFragment::half(e)] + AccFragment::column_step(e);
      if (distance >= size_[AccFragment::half(e)]) frag.x[e] = masked_value;
    }
  }

 private:
  int begin_[2];
  uint32_t size_[2];
};

}  // namespace packattn::sm80
