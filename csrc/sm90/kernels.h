// The wgmma kernels. They run on sm_90 alone, and always need a workspace.
#pragma once

#include "common/params.h"

namespace packattn::sm90 {

// The tile scheduler's counter, padded so that it has a cache line to itself.
constexpr int64_t kCounterBytes = 128;

// `workspace` has `kCounterBytes`.
void forward(const ForwardParams& params, const CudaDevice& device);

int64_t backward_workspace_bytes(const AttentionParams& params);
void backward(const BackwardParams& params, const CudaDevice& device);

}  // namespace packattn::sm90
