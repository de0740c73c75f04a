// Softmax in base 2 and its derivative, for 16 query rows in the registers of one warp.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/piece.cuh"

namespace packattn {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// Turns scores into exp2(score * scale_log2 - shift).
PACKATTN_DEVICE void exponentiate(Piece& scores, float scale_log2, PerRow shift) {
#pragma unroll
  for (int e = 0; e < 8; ++e) scores.x[e] = ptx::exp2(fmaf(scores.x[e], scale_log2, -shift.of(e)));
}

// The forward's running state.
class OnlineSoftmax {
 public:
  // Turns the next scores into weights, and returns the factor for all that was weighed before.
  // Hidden scores are minus infinity, and `scale_log2` must be positive.
  template <int kCount>
  PACKATTN_DEVICE PerRow weigh(Piece (&scores)[kCount], float scale_log2) {
    const PerRow factor = raise_shift<0>(highest_of(scores), scale_log2);
    weigh_as_shifted(scores, scale_log2);
    return factor;
  }

  // The same in parts, for a caller that lets weights grow to 2^kHeadroom before it raises their
  // row's shift. After a row's first keys that is rare, and so is rescaling the output.
  static constexpr int kHeadroom = 6;

  // Over this lane's columns only.
  template <int kCount>
  static PACKATTN_DEVICE PerRow highest_of(const Piece (&scores)[kCount]) {
    PerRow highest{-INFINITY, -INFINITY};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e) highest.of(e) = fmaxf(highest.of(e), scores[n].x[e]);
    }
    return highest;
  }

  PACKATTN_DEVICE bool is_outgrown(PerRow highest, float scale_log2) const {
    return fmaxf(excess(highest.half[0], 0, scale_log2), excess(highest.half[1], 1, scale_log2)) >
           kHeadroom;
  }

  // Returns the factor for all that was weighed before. A row within `kSlack` keeps its shift, so
  // its bits do not depend on whether another row caused the call.
  template <int kSlack = kHeadroom>
  PACKATTN_DEVICE PerRow raise_shift(PerRow highest, float scale_log2) {
    PerRow factor;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float top = ptx::quad_max(highest.half[h]);
      float shift = fmaxf(shift_.half[h], top * scale_log2);
      if (kSlack > 0 && excess(top, h, scale_log2) <= kSlack) shift = shift_.half[h];
      factor.half[h] = ptx::exp2(shift_.half[h] - shift);
      shift_.half[h] = shift;
      sum_.half[h] *= factor.half[h];
    }
    return factor;
  }

  template <int kCount>
  PACKATTN_DEVICE void weigh_as_shifted(Piece (&scores)[kCount], float scale_log2) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      exponentiate(scores[n], scale_log2, shift_);
#pragma unroll
      for (int e = 0; e < 8; ++e) sum_.of(e) += scores[n].x[e];
    }
  }

  struct Result {
    PerRow factor;  // normalises the output
    PerRow lse;     // in natural logarithms
  };

  PACKATTN_DEVICE Result finish() const {
    Result result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = ptx::quad_sum(sum_.half[h]);
      result.factor.half[h] = sum == 0 ? 0 : ptx::reciprocal(sum);
      result.lse.half[h] = (shift_.half[h] + ptx::log2(sum)) * kLn2;
    }
    return result;
  }

 private:
  PACKATTN_DEVICE float excess(float score, int half, float scale_log2) const {
    return fmaf(score, scale_log2, -shift_.half[half]);
  }

  // Finite from the start, so that a row with no key yet never computes infinity minus infinity.
  PerRow shift_{-FLT_MAX, -FLT_MAX};
  PerRow sum_{0, 0};  // over this lane's columns only
};

// Turns dP into dS = P * (dP - delta), still without the scale. delta is rowsum(P * dP) - dLSE.
PACKATTN_DEVICE void differentiate(Piece& d_weights, const Piece& weights, PerRow delta) {
#pragma unroll
  for (int e = 0; e < 8; ++e) d_weights.x[e] = weights.x[e] * (d_weights.x[e] - delta.of(e));
}

// The same where the matmul of dP started from minus delta, which makes the subtraction free.
PACKATTN_DEVICE void differentiate(Piece& d_weights, const Piece& weights) {
#pragma unroll
  for (int e = 0; e < 8; ++e) d_weights.x[e] *= weights.x[e];
}

// rowsum(P * dP) for rows whose keys are all at hand. It equals rowsum(dO * O) without reading O.
// Dividing by rowsum(P) cancels the rounding of the LSE, which grows with the scores.
template <int kCount>
PACKATTN_DEVICE PerRow weighted_mean(const Piece (&weights)[kCount],
                                     const Piece (&values)[kCount]) {
  PerRow total{}, weight{}, mean;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      total.of(e) = fmaf(weights[n].x[e], values[n].x[e], total.of(e));
      weight.of(e) += weights[n].x[e];
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float sum = fmaxf(ptx::quad_sum(weight.half[h]), FLT_MIN);
    mean.half[h] = ptx::quad_sum(total.half[h]) * ptx::reciprocal(sum);
  }
  return mean;
}

}  // namespace packattn
