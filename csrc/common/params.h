// The kernels' parameters. Plain C++, so that the binding compiles without nvcc's front end.
#pragma once

#include <cstdint>
#include <type_traits>

namespace packattn {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

enum class Element { kBf16, kFp16 };

constexpr int kElementBytes = 2;

// In shared memory a row is whole lines of 128 bytes, so head dim 96 ends in 32 columns of zeros.
template <int kColumns>
constexpr int kPaddedColumns = (kColumns + 63) / 64 * 64;

// Bounds tokens * heads + num_segments, so that two indices plus a tile size still fit an int.
constexpr int kIndexLimit = (1 << 30) - 1024;

// A divisor that is known at launch. Dividing by it is a multiplication and a shift (range.cuh), as
// with CUTLASS's FastDivmod.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1u << 31;  // 2^(31 + shift) / value, rounded up
  int shift = 0;                   // log2(value), rounded up

  Divisor() = default;
  explicit Divisor(int positive) : value(positive) {
    while ((int64_t{1} << shift) < value) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << (31 + shift)) + value - 1) / value);
  }
};

// An input of shape [batch, row_length, heads, head_dim], contiguous along head_dim. The strides
// count bytes; they and the address are multiples of 16.
struct StridedTensor {
  const char* data;
  int64_t batch_stride;
  uint32_t token_stride;
  uint32_t head_stride;
};

struct AttentionParams {
  Element element;
  int head_dim;
  StridedTensor q, k, v;
  const int* cu_seqlens;  // [num_segments + 1]; kernels clamp the values
  const int* seqused;     // [num_segments], likewise; null if no segment has padding
  int num_segments;
  int tokens;  // batch * row_length
  Divisor row_length;
  int heads;
  int kv_heads;
  Divisor group;     // GQA: query heads per KV head
  int window_left;   // in [0, tokens]
  int window_right;  // likewise
  float scale;
  // Times log2(e) and moved away from 0 to the nearest normal number: the softcap, or else the
  // scale.
  float scale_log2;
  float scale_over_softcap;
  const float* sinks;  // [heads]
  bool has_softcap, has_sinks;
  bool deterministic;  // whether the order of every sum must be fixed
};

struct ForwardParams : AttentionParams {
  char* out;                  // [tokens, heads, head_dim]
  float* lse;                 // [heads, tokens]
  void* workspace = nullptr;  // null if forward_workspace_bytes() is 0
};

struct BackwardParams : AttentionParams {
  StridedTensor d_out;
  const char* out;
  const float* lse;
  const float* d_lse;  // [heads, tokens], or null
  char* d_q;           // [tokens, heads, head_dim]
  char* d_k;           // [tokens, kv_heads, head_dim]
  char* d_v;           // likewise
  float* d_sinks;      // [heads, tokens], for the caller to sum over tokens
  void* workspace;
};

class SharedMemoryLimits;

// The GPU and the stream of a launch.
struct CudaDevice {
  int index;       // negative for the current device
  int capability;  // 80 for sm_80
  int multiprocessors;
  int shared_memory;  // the most bytes that one block can opt in to
  SharedMemoryLimits* limits;
  void* stream;
};

}  // namespace packattn
