// Reads one segment of the pack from cu_seqlens and seqused.
#pragma once

#include "common/range.cuh"

namespace packattn {

// A document and the padding after it. The tokens past the last entry of cu_seqlens form one more
// segment, with an empty document. Values are clamped, so whatever cu_seqlens and seqused hold, a
// segment lies inside the pack and its document inside one row of the batch.
struct Segment {
  int offset;    // the first token, in the flattened pack
  int length;    // tokens of the document
  int capacity;  // tokens of the document plus its padding
};

PACKATTN_DEVICE int read_offset(const AttentionParams& params, int index) {
  return clamp(__ldg(params.cu_seqlens + index), 0, params.tokens);
}

PACKATTN_DEVICE Segment read_segment(const AttentionParams& params, int index) {
  const int offset = read_offset(params, index);
  if (index == params.num_segments) return {offset, 0, params.tokens - offset};
  const int capacity = max(read_offset(params, index + 1) - offset, 0);
  const int seqused = params.seqused ? __ldg(params.seqused + index) : capacity;
  const int rest_of_row = params.row_length.value - offset % params.row_length;
  return {offset, clamp(seqused, 0, min(capacity, rest_of_row)), capacity};
}

}  // namespace packattn
