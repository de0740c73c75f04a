// The host's side of a launch: choosing the instantiation, and starting it.
#pragma once

#include "common/problem.h"
#include "common/status.h"

namespace packattn {

// Calls `body(element, dim)` with the problem's element type and head size as constants.
template <typename Body>
void specialize(const Problem& problem, Body body) {
  const auto with_element = [&](auto element) {
    if (problem.dim == 64) return body(element, Constant<64>{});
    return body(element, Constant<128>{});
  };
  if (problem.element == Element::kBf16) return with_element(Constant<Element::kBf16>{});
  return with_element(Constant<Element::kFp16>{});
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), LaunchShape shape, const Device& device,
            Arguments... arguments) {
  if (shape.blocks > INT32_MAX) throw std::length_error("too many documents times key heads");
  const void* entry = reinterpret_cast<const void*>(kernel);
  if (shape.shared_bytes >= 48 * 1024) {  // at the limit too, in case a GPU reserves part of it
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.shared_bytes),
          "reserve shared memory");
  }
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(entry, dim3(shape.blocks), dim3(shape.threads), pointers,
                         shape.shared_bytes, static_cast<cudaStream_t>(device.stream)),
        "launch a kernel");
}

}  // namespace packattn
