// The numbers that a query row has in [heads, tokens] tensors, for the 16 rows from `first_row` on.
#pragma once

#include "common/rows.cuh"
#include "common/softmax.cuh"

namespace packattn {

// Rows past the document get `absent`.
template <int kDim>
PACKATTN_DEVICE PerRow load_per_row(const float* source, const SlotRows<kDim>& rows, int first_row,
                                    float absent) {
  PerRow x;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + Piece::row(half);
    x.half[half] =
        ptx::load_global_4(source + rows.lse_index(row), row < rows.document().end, absent);
  }
  return x;
}

template <int kDim>
PACKATTN_DEVICE void store_per_row(float* target, const SlotRows<kDim>& rows, int first_row,
                                   PerRow x) {
  const int half = ptx::lane() % 4, row = first_row + Piece::row(half);
  ptx::store_global_4(target + rows.lse_index(row), half ? x.half[1] : x.half[0],
                      half < 2 && row < rows.document().end);
}

// Infinite past the document, which makes the weights of those rows 0.
template <int kDim>
PACKATTN_DEVICE PerRow load_lse(const Backward& problem, const SlotRows<kDim>& rows,
                                int first_row) {
  return load_per_row(problem.lse, rows, first_row, INFINITY);
}

PACKATTN_DEVICE PerRow to_base_2(PerRow lse) { return lse * kLog2E; }

template <int kDim>
PACKATTN_DEVICE PerRow subtract_d_lse(PerRow delta, const Backward& problem,
                                      const SlotRows<kDim>& rows, int first_row) {
  if (!problem.d_lse) return delta;
  return delta + load_per_row(problem.d_lse, rows, first_row, 0) * -1.0f;
}

}  // namespace packattn
