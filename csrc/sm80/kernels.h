// The mma.sync kernels. They run on sm_80 and everything after it.
#pragma once

#include "common/problem.h"

namespace packattn::sm80 {

void forward(const Forward& problem, const Device& device);

int64_t workspace_bytes(const Problem& problem);
void backward(const Backward& problem, const Device& device);

// The part of `backward` that uses the workspace.
void backward_long(const Backward& problem, const Device& device);

}  // namespace packattn::sm80
