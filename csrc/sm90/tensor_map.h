// Descriptions of tensors for TMA, made by the driver.
#pragma once

#include <cuda.h>

#include "common/problem.h"

namespace packattn::sm90 {

// Each needs a current context, which a thread has after its first stream operation.

// The five axes of source.cuh, for boxes of 64 columns, `box_heads` heads and `box_tokens` tokens.
CUtensorMap map_input(const Problem& problem, const Strided& x, int heads, int box_heads,
                      int box_tokens);

// A dense float32 matrix, for boxes of `box_rows` whole rows.
CUtensorMap map_matrix(float* data, int64_t rows, int columns, int box_rows);

}  // namespace packattn::sm90
