// The host side of a launch: choosing the instantiation, and starting it.
#pragma once

#include "common/params.h"
#include "common/shared_memory_limits.h"
#include "common/status.h"

namespace packattn {

// Calls `body(element, head_dim)` with the dtype and the head dim as compile-time constants.
template <typename Body>
void specialize(const AttentionParams& params, Body body) {
  const auto with_element = [&](auto element) {
    if (params.head_dim == 64) return body(element, Constant<64>{});
    if (params.head_dim == 96) return body(element, Constant<96>{});
    return body(element, Constant<128>{});
  };
  if (params.element == Element::kBf16) return with_element(Constant<Element::kBf16>{});
  return with_element(Constant<Element::kFp16>{});
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), LaunchShape shape, const CudaDevice& device,
            Arguments... arguments) {
  if (shape.blocks > INT32_MAX) throw std::length_error("too many documents times KV heads");
  const void* entry = reinterpret_cast<const void*>(kernel);
  device.limits->reserve(entry, shape.shared_bytes);
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(entry, dim3(shape.blocks), dim3(shape.threads), pointers,
                         shape.shared_bytes, static_cast<cudaStream_t>(device.stream)),
        "launch a kernel");
}

}  // namespace packattn
