// Variants of common/softmax.cuh that save instructions beside mma.sync.
#pragma once

#include "common/softmax.cuh"

namespace packattn::sm80 {

// Online softmax with conditional rescaling. A row's probabilities may grow to 2^kRescaleThreshold
// before its row_max is raised. After a row's first keys that is rare, so few tiles rescale O.
class LazySoftmax : public OnlineSoftmax {
 public:
  static constexpr int kRescaleThreshold = 6;

  PACKATTN_DEVICE bool needs_rescale(PerRow tile_max, float scale_log2) const {
    return fmaxf(excess(tile_max.half[0], 0, scale_log2), excess(tile_max.half[1], 1, scale_log2)) >
           kRescaleThreshold;
  }

  PACKATTN_DEVICE PerRow update_max(PerRow tile_max, float scale_log2) {
    return OnlineSoftmax::update_max<kRescaleThreshold>(tile_max, scale_log2);
  }
};

// Sets every element to the value of its row. An accumulator of dP that starts at -delta makes that
// subtraction free.
template <int kCount>
PACKATTN_DEVICE void fill_rows(AccFragment (&frags)[kCount], PerRow value) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e) frags[i].x[e] = value.of(e);
  }
}

// delta = rowsum(P * dP), for rows whose keys are all in these fragments. It equals rowsum(dO * O)
// without reading O. Dividing by rowsum(P) cancels the LSE's rounding, which grows with the scores.
template <int kCount>
PACKATTN_DEVICE PerRow delta_from_probabilities(const AccFragment (&p)[kCount],
                                                const AccFragment (&dp)[kCount]) {
  PerRow p_dp_sum{}, p_sum{}, delta;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      p_dp_sum.of(e) = fmaf(p[n].x[e], dp[n].x[e], p_dp_sum.of(e));
      p_sum.of(e) += p[n].x[e];
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float sum = fmaxf(ptx::quad_sum(p_sum.half[h]), FLT_MIN);
    delta.half[h] = ptx::quad_sum(p_dp_sum.half[h]) * ptx::reciprocal(sum);
  }
  return delta;
}

}  // namespace packattn::sm80
