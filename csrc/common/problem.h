// What the host tells a kernel. Plain C++, so that the binding compiles without nvcc's front end.
#pragma once

#include <cstdint>
#include <type_traits>

namespace packattn {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

enum class Element { kBf16, kFp16 };

constexpr int kElementBytes = 2;

// Bounds tokens * heads + slots, so that the sum of two indices and a tile's size fits an int.
constexpr int kIndexLimit = (1 << 30) - 1024;

// A divisor that is known at launch, prepared so that dividing is a multiplication and a shift.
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

// An input of shape [rows, row_length, heads, dim], dense along dim. The strides count bytes; they
// and the address are multiples of 16.
struct Strided {
  const char* data;
  int64_t row_stride;
  uint32_t token_stride;
  uint32_t head_stride;
};

struct Problem {
  Element element;
  int dim;
  Strided q, k, v;
  const int* offsets;  // [slots + 1], not trusted
  const int* used;     // [slots], not trusted; null if every slot is full
  int slots;
  int tokens;  // rows * row_length
  Divisor row_length;
  int heads;
  int kv_heads;
  Divisor group;     // query heads to a key head
  int window_left;   // in [0, tokens]
  int window_right;  // likewise
  float scale;
  float scale_log2;    // scale * log2(e), moved away from 0 to the nearest normal number
  bool deterministic;  // whether the order of every sum must be fixed
};

struct Forward : Problem {
  char* out;                  // [tokens, heads, dim]
  float* lse;                 // [heads, tokens]
  void* workspace = nullptr;  // null if forward_workspace_bytes() is 0
};

struct Backward : Problem {
  Strided d_out;
  const char* out;
  const float* lse;
  const float* d_lse;  // [heads, tokens], or null
  char* d_q;           // [tokens, heads, dim]
  char* d_k;           // [tokens, kv_heads, dim]
  char* d_v;           // likewise
  float* workspace;    // null if workspace_bytes() is 0
};

// Where a launch goes.
struct Device {
  int index;       // negative for the current device
  int capability;  // 80 for sm_80
  int multiprocessors;
  int shared_memory;  // the most bytes that one block can opt in to
  void* stream;
};

}  // namespace packattn
