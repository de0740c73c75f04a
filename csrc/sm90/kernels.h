// The wgmma kernels. They run on sm_90 alone, and always need a workspace.
#pragma once

#include "common/params.h"

namespace packattn::sm90 {

int64_t forward_workspace_bytes(const AttentionParams& params, const CudaDevice& device);
void forward(const ForwardParams& params, const CudaDevice& device);

int64_t backward_workspace_bytes(const AttentionParams& params, const CudaDevice& device);
void backward(const BackwardParams& params, const CudaDevice& device);

}  // namespace packattn::sm90
