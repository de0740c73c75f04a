// The choice of kernels for a GPU. Each function only queues work on the device's stream.
#pragma once

#include "common/problem.h"

namespace packattn {

// How much uninitialised memory `forward` needs in `workspace`.
int64_t forward_workspace_bytes(const Device& device);
void forward(const Forward& problem, const Device& device);

// How much uninitialised memory `backward` needs in `workspace`; often none.
int64_t workspace_bytes(const Problem& problem, const Device& device);
void backward(const Backward& problem, const Device& device);

}  // namespace packattn
