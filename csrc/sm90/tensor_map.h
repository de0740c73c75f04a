// TMA descriptors, which CUDA calls tensor maps. The driver encodes them.
#pragma once

#include <cuda.h>

#include "common/params.h"

namespace packattn::sm90 {

// Each needs a current context, which a thread has after its first stream operation.

// The five axes of tma_load.cuh. A box has 64 columns, `box_heads` heads and `box_tokens` tokens.
CUtensorMap make_input_map(const AttentionParams& params, const StridedTensor& x, int heads,
                           int box_heads, int box_tokens);

// A dense float32 matrix, for boxes of `box_rows` whole rows.
CUtensorMap make_matrix_map(float* data, int64_t rows, int columns, int box_rows);

}  // namespace packattn::sm90
