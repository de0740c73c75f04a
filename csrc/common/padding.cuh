// What padding gets. Each function is called by `kThreads` threads, numbered by `thread`, and
// writes the part of a slot's padding that lies in one tile.
#pragma once

#include <cmath>

#include "common/rows.cuh"

namespace packattn {

template <int kThreads, int kDim>
PACKATTN_DEVICE void pad_results(const Forward& problem, const SlotRows<kDim>& rows,
                                 Range tile_rows, int thread) {
  const Range padding = rows.padding() & tile_rows;
  if (padding.empty()) return;
  write_zeros<kDim, kThreads>(rows.queries(problem.out), padding, thread);
#pragma unroll 1
  for (int row = padding.begin + thread; row < padding.end; row += kThreads) {
    problem.lse[rows.lse_index(row)] = -INFINITY;
  }
}

template <int kThreads, int kDim>
PACKATTN_DEVICE void pad_gradients(const Backward& problem, const SlotRows<kDim>& rows,
                                   Range tile_tokens, int thread) {
  const Range padding = Range{rows.slot.length, rows.slot.capacity} & tile_tokens;
  if (padding.empty()) return;
  write_zeros<kDim, kThreads>(rows.queries(problem.d_q), rows.of_tokens(padding), thread);
  write_zeros<kDim, kThreads>(rows.keys(problem.d_k), padding, thread);
  write_zeros<kDim, kThreads>(rows.keys(problem.d_v), padding, thread);
}

}  // namespace packattn
