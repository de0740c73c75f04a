// Turns CUDA's return codes into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace packattn {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("packattn could not ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace packattn
