// Writes the results of padding tokens: zeros, and an LSE of minus infinity. Each function is
// called by `kThreads` threads, numbered by `thread`.
#pragma once

#include <cmath>

#include "common/rows.cuh"

namespace packattn {

// `padding` counts query rows.
template <int kThreads, int kHeadDim>
PACKATTN_DEVICE void pad_output(const ForwardParams& params, const SegmentRows<kHeadDim>& rows,
                                Range padding, int thread) {
  write_zeros<kHeadDim, kThreads>(rows.queries(params.out), padding, thread);
#pragma unroll 1
  for (int row = padding.begin + thread; row < padding.end; row += kThreads) {
    params.lse[rows.lse_index(row)] = -INFINITY;
  }
}

// `padding` counts tokens.
template <int kThreads, int kHeadDim>
PACKATTN_DEVICE void pad_gradients(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                                   Range padding, int thread) {
  write_zeros<kHeadDim, kThreads>(rows.queries(params.d_q), rows.of_tokens(padding), thread);
  write_zeros<kHeadDim, kThreads>(rows.keys(params.d_k), padding, thread);
  write_zeros<kHeadDim, kThreads>(rows.keys(params.d_v), padding, thread);
}

}  // namespace packattn
