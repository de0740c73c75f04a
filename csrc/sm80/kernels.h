// The mma.sync kernels. They run on sm_80 and everything after it.
#pragma once

#include "common/params.h"

namespace packattn::sm80 {

void forward(const ForwardParams& params, const CudaDevice& device);

int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device);
void backward(const BackwardParams& params, const CudaDevice& device);

}  // namespace packattn::sm80
