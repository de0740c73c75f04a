// A C interface to FlashAttention 2's causal bf16 kernels, for contiguous packs, at -DHEAD_SIZE.
//
// Its own launch code chooses the tiles and the grids. This file fills in the parameters as its
// torch binding does for flash_attn_varlen_func.

#include <cmath>
#include <string>

#include "static_switch.h"

// Two run-time switches remain after the FLASHATTENTION_DISABLE_ macros, and a packed call without
// dropout takes the false side of both. Fixing them there cuts the kernels to compile to a third.
#undef BOOL_SWITCH
#define BOOL_SWITCH(condition, name, ...)                                    \
  [&] {                                                                      \
    if (condition) throw std::logic_error(#name " = true was not compiled"); \
    constexpr static bool name = false;                                      \
    return __VA_ARGS__();                                                    \
  }()

#include "flash_bwd_launch_template.h"
#include "flash_fwd_launch_template.h"

#define JOIN(a, b) a##b
#define FOR_HEAD_SIZE(prefix, size) JOIN(prefix, size)

// Mirrored by `_Call` in __init__.py.
struct Call {
  void *q, *k, *v, *out, *lse;
  int* offsets;
  void *d_out, *d_q, *d_k, *d_v;
  void *d_k_per_head, *d_v_per_head;  // [tokens, heads, dim]; d_k and d_v if heads == kv_heads
  void *d_q_accumulator, *delta;      // float32, with 128 spare rows for each document
  uint64_t* rng_state;
  int tokens, documents, longest, heads, kv_heads;
};

namespace bridge {

using Element = cutlass::bfloat16_t;
constexpr int kVector = 16 / sizeof(Element);

// FlashAttention leaves this sum to torch. Here it gets the least work that can do it, 16 bytes an
// access and each byte once, so that any error in the counts is in FlashAttention's favour.
__global__ void sum_over_group(const uint4* per_head, uint4* sums, int group, int vectors) {
  constexpr int kRow = HEAD_SIZE / kVector;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= vectors) return;
  const uint4* source = per_head + size_t{index / kRow} * group * kRow + index % kRow;
  float2 total[kVector / 2] = {};
  for (int head = 0; head < group; ++head) {
    const uint4 vector = source[head * kRow];
    const unsigned pairs[] = {vector.x, vector.y, vector.z, vector.w};
    for (int i = 0; i < kVector / 2; ++i) {
      total[i].x += __uint_as_float(pairs[i] << 16);
      total[i].y += __uint_as_float(pairs[i] & 0xffff0000u);
    }
  }
  uint4 result;
  for (int i = 0; i < kVector / 2; ++i)
    reinterpret_cast<__nv_bfloat162*>(&result)[i] = __float22bfloat162_rn(total[i]);
  sums[index] = result;
}

flash::Flash_bwd_params parameters(const Call& call) {
  flash::Flash_bwd_params p = {};
  p.q_ptr = call.q, p.k_ptr = call.k, p.v_ptr = call.v, p.o_ptr = call.out;
  p.do_ptr = call.d_out, p.dq_ptr = call.d_q;
  p.dk_ptr = call.d_k_per_head, p.dv_ptr = call.d_v_per_head;
  p.softmax_lse_ptr = call.lse, p.dsoftmax_sum = call.delta, p.dq_accum_ptr = call.d_q_accumulator;
  p.rng_state = call.rng_state;

  p.q_row_stride = p.o_row_stride = p.do_row_stride = call.heads * HEAD_SIZE;
  p.dq_row_stride = p.dk_row_stride = p.dv_row_stride = call.heads * HEAD_SIZE;
  p.k_row_stride = p.v_row_stride = call.kv_heads * HEAD_SIZE;
  p.q_head_stride = p.k_head_stride = p.v_head_stride = p.o_head_stride = HEAD_SIZE;
  p.do_head_stride = p.dq_head_stride = p.dk_head_stride = p.dv_head_stride = HEAD_SIZE;

  p.cu_seqlens_q = p.cu_seqlens_k = call.offsets;
  p.is_seqlens_k_cumulative = p.unpadded_lse = true;
  p.b = call.documents, p.total_q = call.tokens;
  p.h = call.heads, p.h_k = call.kv_heads, p.h_h_k_ratio = call.heads / call.kv_heads;
  p.d = p.d_rounded = HEAD_SIZE;
  p.seqlen_q = p.seqlen_k = call.longest;
  p.seqlen_q_rounded = p.seqlen_k_rounded = (call.longest + 127) / 128 * 128;

  p.is_bf16 = p.is_causal = true;
  p.window_size_left = call.longest, p.window_size_right = 0;
  p.scale_softmax = p.scale_softmax_rp_dropout = 1 / std::sqrt(float{HEAD_SIZE});
  p.scale_softmax_log2 = p.scale_softmax * M_LOG2E;
  p.p_dropout = p.rp_dropout = 1, p.p_dropout_in_uint8_t = 255;  // the chance of keeping a weight
  return p;
}

void launch_sum(const Call& call, const void* per_head, void* sums) {
  constexpr int kThreads = 256;
  const int vectors = call.tokens * call.kv_heads * (HEAD_SIZE / kVector);
  sum_over_group<<<(vectors + kThreads - 1) / kThreads, kThreads>>>(
      static_cast<const uint4*>(per_head), static_cast<uint4*>(sums), call.heads / call.kv_heads,
      vectors);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <typename Function>
const char* error_of(Function function) {
  thread_local std::string message;
  try {
    function();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Each returns an error message, or null.
extern "C" const char* fa2_forward(const Call* call) {
  return error_of([&] {
    flash::Flash_fwd_params p = parameters(*call);
    flash::FOR_HEAD_SIZE(run_mha_fwd_hdim, HEAD_SIZE)<Element, true>(p, nullptr);
  });
}

extern "C" const char* fa2_backward(const Call* call) {
  return error_of([&] {
    flash::Flash_bwd_params p = parameters(*call);
    flash::FOR_HEAD_SIZE(run_mha_bwd_hdim, HEAD_SIZE)<Element, true>(p, nullptr);
    if (call->heads == call->kv_heads) return;
    launch_sum(*call, call->d_k_per_head, call->d_k);
    launch_sum(*call, call->d_v_per_head, call->d_v);
  });
}

}  // namespace bridge
