// Online softmax in base 2, and the softmax backward, for 16 query rows in the registers of a warp.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/fragment.cuh"

namespace packattn {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// Turns scores into exp2(score * scale_log2 - row_max). The backward passes the LSE as `row_max`.
PACKATTN_DEVICE void exponentiate(AccFragment& scores, float scale_log2, PerRow row_max) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    scores.x[e] = ptx::exp2(fmaf(scores.x[e], scale_log2, -row_max.of(e)));
  }
}

// For each KV tile, call `update_max`, rescale the output accumulator by what it returns, and call
// `exp_and_sum`. Masked scores are minus infinity, and `scale_log2` must be positive.
class OnlineSoftmax {
 public:
  // The highest unscaled score of each row, over this lane's columns only.
  template <int kCount>
  static PACKATTN_DEVICE PerRow lane_max(const AccFragment (&scores)[kCount]) {
    PerRow tile_max{-INFINITY, -INFINITY};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e) tile_max.of(e) = fmaxf(tile_max.of(e), scores[n].x[e]);
    }
    return tile_max;
  }

  // Raises row_max, and returns the factor that rescales all earlier tiles. A row that would rise
  // by at most `kThreshold` keeps its row_max, so its bits do not depend on whether another row
  // caused the call.
  template <int kThreshold>
  PACKATTN_DEVICE PerRow update_max(PerRow tile_max, float scale_log2) {
    PerRow rescale;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float max_score = ptx::quad_max(tile_max.half[h]);
      float row_max = fmaxf(row_max_.half[h], max_score * scale_log2);
      if (kThreshold > 0 && excess(max_score, h, scale_log2) <= kThreshold) {
        row_max = row_max_.half[h];
      }
      rescale.half[h] = ptx::exp2(row_max_.half[h] - row_max);
      row_max_.half[h] = row_max;
      row_sum_.half[h] *= rescale.half[h];
    }
    return rescale;
  }

  // Turns scores into unnormalised probabilities, and adds them to row_sum.
  template <int kCount>
  PACKATTN_DEVICE void exp_and_sum(AccFragment (&scores)[kCount], float scale_log2) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      exponentiate(scores[n], scale_log2, row_max_);
#pragma unroll
      for (int e = 0; e < 8; ++e) row_sum_.of(e) += scores[n].x[e];
    }
  }

  struct FinalStats {
    PerRow inv_sum;  // normalises the output
    PerRow lse;      // in natural logarithms

    // A sink is one more score, with no value. `head_of(row)` is the head of one of the 16 rows.
    template <typename HeadOf>
    PACKATTN_DEVICE void add_sinks(const AttentionParams& params, HeadOf head_of) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float sink = __ldg(params.sinks + head_of(AccFragment::row(h)));
        const float highest = fmaxf(fmaxf(lse.half[h], sink), -FLT_MAX);
        const float keys = ptx::exp2((lse.half[h] - highest) * kLog2E);
        const float all = keys + ptx::exp2((sink - highest) * kLog2E);
        inv_sum.half[h] *= all == 0 ? 0 : keys * ptx::reciprocal(all);
        lse.half[h] = fmaf(ptx::log2(all), kLn2, highest);
      }
    }
  };

  PACKATTN_DEVICE FinalStats finalize() const {
    FinalStats stats;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float row_sum = ptx::quad_sum(row_sum_.half[h]);
      stats.inv_sum.half[h] = row_sum == 0 ? 0 : ptx::reciprocal(row_sum);
      stats.lse.half[h] = (row_max_.half[h] + ptx::log2(row_sum)) * kLn2;
    }
    return stats;
  }

 protected:
  // How far a score lies above row_max, in powers of two.
  PACKATTN_DEVICE float excess(float score, int half, float scale_log2) const {
    return fmaf(score, scale_log2, -row_max_.half[half]);
  }

 private:
  // Already multiplied by scale_log2. It starts finite, so that a row with no key yet never
  // computes infinity minus infinity.
  PerRow row_max_{-FLT_MAX, -FLT_MAX};
  PerRow row_sum_{0, 0};  // over this lane's columns only, until `finalize`
};

// Turns dP into dS = P * (dP - delta), still without the scale. delta is rowsum(P * dP) - dLSE.
PACKATTN_DEVICE void softmax_backward(AccFragment& dp, const AccFragment& p, PerRow delta) {
#pragma unroll
  for (int e = 0; e < 8; ++e) dp.x[e] = p.x[e] * (dp.x[e] - delta.of(e));
}

// One row's part of the gradient of its head's sink.
PACKATTN_DEVICE float sink_backward(float sink, float lse, float delta) {
  return -ptx::exp2((sink - lse) * kLog2E) * delta;
}

}  // namespace packattn
