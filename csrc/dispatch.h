// The choice of kernels for a GPU. Each function only queues work on the device's stream.
#pragma once

#include "common/params.h"

namespace packattn {

// How much uninitialised memory `forward` needs in `workspace`.
int64_t forward_workspace_bytes(const AttentionParams& params, const CudaDevice& device);
void forward(const ForwardParams& params, const CudaDevice& device);

// How much uninitialised memory `backward` needs in `workspace`.
int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device);
void backward(const BackwardParams& params, const CudaDevice& device);

}  // namespace packattn
