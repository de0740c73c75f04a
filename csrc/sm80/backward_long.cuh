// The part of the backward that adds to dq_accum.
#pragma once

#include "common/backward_workspace.cuh"
#include "common/plan.cuh"

namespace packattn::sm80 {

Plan make_long_plan(const AttentionParams& params, const BackwardWorkspace& workspace,
                    const CudaDevice& device, Arena& arena);

void backward_long(const BackwardParams& params, const BackwardWorkspace& workspace,
                   const Plan& plan, const CudaDevice& device);

}  // namespace packattn::sm80
