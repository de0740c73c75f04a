// A C interface to FlashAttention 2's causal bf16 kernels, for contiguous packs, at -DHEAD_DIM.
//
// FlashAttention's own launch code chooses the tiles and the grids. This file fills in the
// parameters as its torch binding does for flash_attn_varlen_func.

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
#define FOR_HEAD_DIM(prefix, head_dim) JOIN(prefix, head_dim)

// Mirrored by `_Fa2Arguments` in __init__.py.
struct Fa2Arguments {
  void *q, *k, *v, *out, *lse;
  int* cu_seqlens;
  void *d_out, *d_q, *d_k, *d_v;
  void *d_k_per_head, *d_v_per_head;  // [tokens, heads, head_dim]; d_k and d_v if heads == kv_heads
  void *dq_accum, *delta;             // float32, with 128 spare rows for each document
  uint64_t* rng_state;
  int tokens, documents, max_seqlen, heads, kv_heads;
};

namespace bridge {

using cutlass::bfloat16_t;
constexpr int kVector = 16 / sizeof(bfloat16_t);

// Under GQA, FlashAttention leaves the sum of dK and dV over the group to torch. This kernel does
// it with the least possible work, 16 bytes an access and each byte once, so that any error in the
// counts is in FlashAttention's favour.
__global__ void sum_over_group(const uint4* per_head, uint4* sums, int group, int vectors) {
  constexpr int kRow = HEAD_DIM / kVector;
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

flash::Flash_bwd_params parameters(const Fa2Arguments& args) {
  flash::Flash_bwd_params p = {};
  p.q_ptr = args.q, p.k_ptr = args.k, p.v_ptr = args.v, p.o_ptr = args.out;
  p.do_ptr = args.d_out, p.dq_ptr = args.d_q;
  p.dk_ptr = args.d_k_per_head, p.dv_ptr = args.d_v_per_head;
  p.softmax_lse_ptr = args.lse, p.dsoftmax_sum = args.delta, p.dq_accum_ptr = args.dq_accum;
  p.rng_state = args.rng_state;

  p.q_row_stride = p.o_row_stride = p.do_row_stride = args.heads * HEAD_DIM;
  p.dq_row_stride = p.dk_row_stride = p.dv_row_stride = args.heads * HEAD_DIM;
  p.k_row_stride = p.v_row_stride = args.kv_heads * HEAD_DIM;
  p.q_head_stride = p.k_head_stride = p.v_head_stride = p.o_head_stride = HEAD_DIM;
  p.do_head_stride = p.dq_head_stride = p.dk_head_stride = p.dv_head_stride = HEAD_DIM;

  p.cu_seqlens_q = p.cu_seqlens_k = args.cu_seqlens;
  p.is_seqlens_k_cumulative = p.unpadded_lse = true;
  p.b = args.documents, p.total_q = args.tokens;
  p.h = args.heads, p.h_k = args.kv_heads, p.h_h_k_ratio = args.heads / args.kv_heads;
  p.d = p.d_rounded = HEAD_DIM;
  p.seqlen_q = p.seqlen_k = args.max_seqlen;
  p.seqlen_q_rounded = p.seqlen_k_rounded = (args.max_seqlen + 127) / 128 * 128;

  p.is_bf16 = p.is_causal = true;
  p.window_size_left = args.max_seqlen, p.window_size_right = 0;
  p.scale_softmax = p.scale_softmax_rp_dropout = 1 / std::sqrt(float{HEAD_DIM});
  p.scale_softmax_log2 = p.scale_softmax * M_LOG2E;
  p.p_dropout = p.rp_dropout = 1,
  p.p_dropout_in_uint8_t = 255;  // the chance of keeping a probability
  return p;
}

void launch_sum(const Fa2Arguments& args, const void* per_head, void* sums) {
  constexpr int kThreads = 256;
  const int vectors = args.tokens * args.kv_heads * (HEAD_DIM / kVector);
  sum_over_group<<<(vectors + kThreads - 1) / kThreads, kThreads>>>(
      static_cast<const uint4*>(per_head), static_cast<uint4*>(sums), args.heads / args.kv_heads,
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
extern "C" const char* fa2_forward(const Fa2Arguments* args) {
  return error_of([&] {
    flash::Flash_fwd_params p = parameters(*args);
    flash::FOR_HEAD_DIM(run_mha_fwd_hdim, HEAD_DIM)<bfloat16_t, true>(p, nullptr);
  });
}

extern "C" const char* fa2_backward(const Fa2Arguments* args) {
  return error_of([&] {
    flash::Flash_bwd_params p = parameters(*args);
    flash::FOR_HEAD_DIM(run_mha_bwd_hdim, HEAD_DIM)<bfloat16_t, true>(p, nullptr);
    if (args->heads == args->kv_heads) return;
    launch_sum(*args, args->d_k_per_head, args->d_k);
    launch_sum(*args, args->d_v_per_head, args->d_v);
  });
}

}  // namespace bridge
