// The three things that FlashAttention's kernels take from torch, so that they build without it.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <tuple>

#define C10_CUDA_CHECK(call)                               \
  do {                                                     \
    if (cudaError_t error = (call); error != cudaSuccess)  \
      throw std::runtime_error(cudaGetErrorString(error)); \
  } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

namespace at {

// Dropout is compiled out, so the compiler drops every use of these.
struct PhiloxCudaState {
  uint64_t seed, offset;
};

namespace cuda::philox {
__host__ __device__ inline std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState state) {
  return {state.seed, state.offset};
}
}  // namespace cuda::philox

}  // namespace at
