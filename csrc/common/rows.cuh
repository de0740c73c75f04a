// Where the rows of one slot and one key head lie in global memory.
//
// On the key side a row is a token. On the query side the heads of the group are folded in: row r
// is token r / group of the group's head r % group. Short documents then fill their tiles, keys are
// loaded once for the whole group, and the sum of dK and dV over the group is part of a matmul.
#pragma once

#include "common/work.cuh"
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

template <int kDim>
struct SlotRows {
  static constexpr uint32_t kRowBytes = kDim * kElementBytes;

  const Problem& problem;
  Slot slot;
  int kv_head;

  // The same rows, which the compiler cannot tell. So it computes their addresses afresh, where it
  // would have kept earlier ones in registers that the accumulators need.
  PACKATTN_DEVICE SlotRows anew() const {
    return {
        problem, {ptx::uniform(slot.offset), slot.length, slot.capacity}, ptx::uniform(kv_head)};
  }

  // The query rows of the document, and of the padding after it.
  PACKATTN_DEVICE Range document() const { return of_tokens({0, slot.length}); }
  PACKATTN_DEVICE Range padding() const { return of_tokens({slot.length, slot.capacity}); }

  PACKATTN_DEVICE Range of_tokens(Range tokens) const {
    return {tokens.begin * problem.group.value, tokens.end * problem.group.value};
  }

  // The document's tokens among these query rows.
  PACKATTN_DEVICE Range tokens(Range rows) const {
    const int end = min(rows.end, document().end);
    if (end <= rows.begin) return {0, 0};
    return {rows.begin / problem.group, (end - 1) / problem.group + 1};
  }

  // Strided inputs. Only the document's rows may be used.
  PACKATTN_DEVICE KeyRows keys(const Strided& x) const { return {at(x, kv_head), x.token_stride}; }

  PACKATTN_DEVICE QueryRows queries(const Strided& x) const {
    return {at(x, first_head()), x.token_stride, x.head_stride, problem.group};
  }

  // Contiguous tensors. The padding's rows may be used too.
  PACKATTN_DEVICE KeyRows keys(const char* x) const {
    return {at(x, problem.kv_heads, kv_head), problem.kv_heads * kRowBytes};
  }

  PACKATTN_DEVICE QueryRows queries(const char* x) const {
    return {at(x, problem.heads, first_head()), problem.heads * kRowBytes, kRowBytes,
            problem.group};
  }

  // A query row's index in a [heads, tokens] tensor.
  PACKATTN_DEVICE int lse_index(int row) const {
    return (first_head() + row % problem.group) * problem.tokens + slot.offset +
           row / problem.group;
  }

  PACKATTN_DEVICE int first_head() const { return kv_head * problem.group.value; }

  PACKATTN_DEVICE const char* at(const Strided& x, uint32_t head) const {
    const uint32_t row = slot.offset / problem.row_length, token = slot.offset % problem.row_length;
    return x.data + row * x.row_stride + uint64_t{token} * x.token_stride +
           uint64_t{head} * x.head_stride;
  }

  PACKATTN_DEVICE const char* at(const char* x, int heads, int head) const {
    return x + uint64_t{static_cast<uint32_t>(slot.offset * heads + head)} * kRowBytes;
  }
};

// Called by `kThreads` threads, numbered by `thread`.
template <int kDim, int kThreads, typename Rows>
PACKATTN_DEVICE void write_zeros(const Rows& target, Range rows, int thread) {
  constexpr int kThreadsPerRow = kDim * kElementBytes / 16;
#pragma unroll 1
  for (int row = rows.begin + thread / kThreadsPerRow; row < rows.end;
       row += kThreads / kThreadsPerRow) {
    ptx::store_global_16(target[row] + thread % kThreadsPerRow * 16, uint4{});
  }
}

}  // namespace packattn
