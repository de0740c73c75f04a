// When the backward accumulates dQ with atomics, in a float32 buffer called dq_accum. That takes
// five GEMMs where the deterministic backward takes seven.
#pragma once

#include "common/params.h"

namespace packattn {

// From this length on, the two GEMMs saved outweigh the memory traffic of dq_accum.
constexpr int kLongDocument = 768;

// Not under a narrow window, where a long document's tiles have as little work as a short one's.
inline bool needs_dq_accum(const AttentionParams& params) {
  return !params.deterministic && params.tokens >= kLongDocument &&
         params.window_left + params.window_right >= kLongDocument;
}

}  // namespace packattn
