// The wgmma kernels. They run on sm_90 alone, and always need a workspace.
#pragma once

#include "common/problem.h"

namespace packattn::sm90 {

// The ticket counter, and room to keep what follows it on a cache line of its own.
constexpr int64_t kCounterBytes = 128;

// `workspace` has `kCounterBytes`.
void forward(const Forward& problem, const Device& device);

int64_t workspace_bytes(const Problem& problem);
void backward(const Backward& problem, const Device& device);

}  // namespace packattn::sm90
