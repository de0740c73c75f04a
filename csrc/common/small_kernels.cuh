// The launches around a persistent kernel, on both architectures.
#pragma once

#include "common/backward_workspace.cuh"
#include "common/plan.cuh"

namespace packattn {

void write_plan(const AttentionParams& params, const Plan& plan, const CudaDevice& device);

// Writes the plans, of which the second may be empty, and readies the workspace.
void preprocess(const BackwardParams& params, const BackwardWorkspace& workspace, const Plan& plan,
                const Plan& long_plan, const CudaDevice& device);

// Finishes dK and dV, if the workspace has partials.
void sum_partials(const BackwardParams& params, const BackwardWorkspace& workspace,
                  const CudaDevice& device);

}  // namespace packattn
