// Global-memory addresses of the rows of one segment and one KV head.
//
// A row of K or V is a token. Query rows pack GQA: row r is token r / group, and head r % group of
// the KV head's group. Short documents then fill their tiles, K and V are loaded once for the whole
// group, and the sum of dK and dV over the group happens inside a GEMM.
#pragma once

#include "common/segment.cuh"
#include "ptx/memory.cuh"

namespace packattn {

struct KeyRows {
  const char* first;
  uint32_t token_stride;

  PACKATTN_DEVICE char* operator[](uint32_t row) const {
    return ptx::advance(first, row, token_stride);
  }
};

struct QueryRows {
  const char* first;
  uint32_t token_stride, head_stride;
  Divisor group;

  PACKATTN_DEVICE char* operator[](int row) const {
    const uint32_t token = row / group, head = row % group;
    return ptx::advance(ptx::advance(first, token, token_stride), head, head_stride);
  }
};

template <int kHeadDim>
struct SegmentRows {
  static constexpr uint32_t kRowBytes = kHeadDim * kElementBytes;

  const AttentionParams& params;
  Segment segment;
  int kv_head;

  // The query rows of the document, and of the padding after it.
  PACKATTN_DEVICE Range document() const { return of_tokens({0, segment.length}); }
  PACKATTN_DEVICE Range padding() const { return of_tokens({segment.length, segment.capacity}); }

  // The query rows of these tokens.
  PACKATTN_DEVICE Range of_tokens(Range tokens) const {
    return {tokens.begin * params.group.value, tokens.end * params.group.value};
  }

  // The tokens that these query rows belong to, without the padding.
  PACKATTN_DEVICE Range tokens(Range rows) const {
    const int end = min(rows.end, document().end);
    if (end <= rows.begin) return {0, 0};
    return {rows.begin / params.group, (end - 1) / params.group + 1};
  }

  // The rows of a strided input. Only the document's rows may be accessed.
  PACKATTN_DEVICE KeyRows keys(const StridedTensor& x) const {
    return {at(x, kv_head), x.token_stride};
  }

  PACKATTN_DEVICE QueryRows queries(const StridedTensor& x) const {
    return {at(x, first_head()), x.token_stride, x.head_stride, params.group};
  }

  // The rows of a contiguous tensor. The padding's rows may be accessed too.
  PACKATTN_DEVICE KeyRows keys(const char* x) const {
    return {at(x, params.kv_heads, kv_head), params.kv_heads * kRowBytes};
  }

  PACKATTN_DEVICE QueryRows queries(const char* x) const {
    return {at(x, params.heads, first_head()), params.heads * kRowBytes, kRowBytes, params.group};
  }

  // A query row's index in a [heads, tokens] tensor.
  PACKATTN_DEVICE int lse_index(int row) const {
    return (first_head() + row % params.group) * params.tokens + segment.offset +
           row / params.group;
  }

  PACKATTN_DEVICE int first_head() const { return kv_head * params.group.value; }

  // The address of one head of the segment's first token.
  PACKATTN_DEVICE const char* at(const StridedTensor& x, uint32_t head) const {
    const uint32_t batch = segment.offset / params.row_length;
    const uint32_t token = segment.offset % params.row_length;
    return x.data + batch * x.batch_stride + uint64_t{token} * x.token_stride +
           uint64_t{head} * x.head_stride;
  }

  PACKATTN_DEVICE const char* at(const char* x, int heads, int head) const {
    return x + uint64_t{static_cast<uint32_t>(segment.offset * heads + head)} * kRowBytes;
  }
};

// Called by `kThreads` threads, numbered by `thread`.
template <int kHeadDim, int kThreads, typename Rows>
PACKATTN_DEVICE void write_zeros(const Rows& target, Range rows, int thread) {
  constexpr int kThreadsPerRow = kPaddedColumns<kHeadDim> * kElementBytes / 16;
  const int byte = thread % kThreadsPerRow * 16;
#pragma unroll 1
  for (int row = rows.begin + thread / kThreadsPerRow; row < rows.end;
       row += kThreads / kThreadsPerRow) {
    ptx::store_global_16(target[row] + byte, uint4{}, byte < kHeadDim * kElementBytes);
  }
}

}  // namespace packattn
