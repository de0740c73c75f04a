// Loads and stores of the LSE and its gradient, which are [heads, tokens] tensors. Each function
// covers the 16 query rows from `first_row` on.
#pragma once

#include "common/backward_workspace.cuh"
#include "common/rows.cuh"
#include "common/softmax.cuh"

namespace packattn::sm80 {

// Rows past the document get `otherwise`.
template <int kHeadDim>
PACKATTN_DEVICE PerRow load_per_row(const float* source, const SegmentRows<kHeadDim>& rows,
                                    int first_row, float otherwise) {
  PerRow x;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + AccFragment::row(half);
    x.half[half] =
        ptx::load_global_4(source + rows.lse_index(row), row < rows.document().end, otherwise);
  }
  return x;
}

template <int kHeadDim>
PACKATTN_DEVICE void store_per_row(float* target, const SegmentRows<kHeadDim>& rows, int first_row,
                                   PerRow x) {
  const int half = ptx::lane() % 4, row = first_row + AccFragment::row(half);
  ptx::store_global_4(target + rows.lse_index(row), half ? x.half[1] : x.half[0],
                      half < 2 && row < rows.document().end);
}

// Rows past the document get infinity, which makes their probabilities 0.
template <int kHeadDim>
PACKATTN_DEVICE PerRow load_lse(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                                int first_row) {
  return load_per_row(params.lse, rows, first_row, INFINITY);
}

// For a document whose stats the preprocess kernel has written.
template <float RowStats::* kStat, int kHeadDim>
PACKATTN_DEVICE PerRow load_stat(const BackwardWorkspace& workspace,
                                 const SegmentRows<kHeadDim>& rows, int first_row,
                                 float otherwise) {
  const int row = first_row + AccFragment::row(0), end = rows.document().end;
  const RowStats* const stats =
      workspace.stats(rows.params, rows.kv_head, rows.segment.offset) + row;
  return {ptx::load_global_4(&(stats[0].*kStat), row < end, otherwise),
          ptx::load_global_4(&(stats[8].*kStat), row + 8 < end, otherwise)};
}

template <int kHeadDim>
PACKATTN_DEVICE PerRow load_delta(const BackwardWorkspace& workspace,
                                  const SegmentRows<kHeadDim>& rows, int first_row) {
  return load_stat<&RowStats::delta>(workspace, rows, first_row, 0);
}

PACKATTN_DEVICE PerRow to_base_2(PerRow lse) { return lse * kLog2E; }

template <int kHeadDim>
PACKATTN_DEVICE PerRow subtract_d_lse(PerRow delta, const BackwardParams& params,
                                      const SegmentRows<kHeadDim>& rows, int first_row) {
  if (!params.d_lse) return delta;
  return delta + load_per_row(params.d_lse, rows, first_row, 0) * -1.0f;
}

}  // namespace packattn::sm80
