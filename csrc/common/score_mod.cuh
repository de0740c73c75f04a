// The one hook on the scores, between Q K^T and the mask. A kernel is compiled for each score mod,
// so the one that does nothing costs nothing.
//
// `apply` changes a fragment of scores in place, and returns the derivative. The softmax multiplies
// what it leaves by `scale_log2`, and dQ and dK are multiplied by `scale`.
#pragma once

#include "common/launch.cuh"
#include "common/softmax.cuh"

namespace packattn {

struct NoScoreMod {
  static constexpr bool kIsIdentity = true;

  static PACKATTN_DEVICE AccFragment apply(const AttentionParams&, AccFragment&) {
    return {1, 1, 1, 1, 1, 1, 1, 1};
  }
};

// softcap * tanh(score * scale / softcap). The outer factor is in `scale_log2`.
struct Softcap {
  static constexpr bool kIsIdentity = false;

  static PACKATTN_DEVICE AccFragment apply(const AttentionParams& params, AccFragment& scores) {
    AccFragment derivative;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      scores.x[e] = tanh(scores.x[e] * params.scale_over_softcap);
      derivative.x[e] = fmaf(-scores.x[e], scores.x[e], 1);
    }
    return derivative;
  }

 private:
  // tanh.approx has 11 bits, and a cap of 50 would make that an error of 2% in a probability. Near
  // 0 this takes the series, because the formula with exp cancels.
  static PACKATTN_DEVICE float tanh(float x) {
    const float square = x * x;
    const float series = fmaf(fmaf(square, 2.0f / 15, -1.0f / 3), square * x, x);
    const float formula = fmaf(ptx::reciprocal(ptx::exp2(x * (2 * kLog2E)) + 1), -2, 1);
    return square < 1.0f / 64 ? series : formula;
  }
};

// For the forward, which has no use for the derivative.
template <typename ScoreMod, int kCount>
PACKATTN_DEVICE void modify_scores(const AttentionParams& params, AccFragment (&scores)[kCount]) {
#pragma unroll
  for (AccFragment& frag : scores) ScoreMod::apply(params, frag);
}

// Calls `body(element, head_dim, score_mod)`.
template <typename Body>
void specialize_with_score_mod(const AttentionParams& params, Body body) {
  specialize(params, [&](auto element, auto head_dim) {
    if (params.has_softcap) return body(element, head_dim, Softcap{});
    return body(element, head_dim, NoScoreMod{});
  });
}

}  // namespace packattn
