// The backward's workspace in global memory. A deterministic call has only the tile scheduler's
// counter. Otherwise long documents also have dq_accum, the float32 dQ that their work tiles add
// to, and their delta.
//
//   counter    kCounterBytes
//   dq_accum   [head sets of all KV heads, Q tiles, 4 warps, 16 x head_dim], without the scale
//   delta      [heads, tokens]
#pragma once

#include "common/dq_accum.h"
#include "common/segment.cuh"
#include "sm90/kernels.h"
#include "sm90/tile_coords.cuh"

namespace packattn::sm90 {

// A warp's part of dq_accum has its register layout, [fragment][elements 0 to 3, 4 to 7][lane], so
// staging it has no bank conflicts. To TMA, dq_accum is a matrix with one fragment in each row.
constexpr int kFragFloats = kFragSize * kFragSize;

PACKATTN_DEVICE int vector_index(int frag, int vector) {
  return (2 * frag + vector) * 32 + ptx::lane();
}

class BackwardWorkspace {
 public:
  static int64_t bytes(const AttentionParams& params) {
    if (!needs_dq_accum(params)) return kCounterBytes;
    const int64_t floats = frags(params) * kFragFloats + params.heads * params.tokens;
    return kCounterBytes + floats * sizeof(float);
  }

  static int64_t frags(const AttentionParams& params) {
    const PackGqa gqa(params.group.value);
    const int64_t tiles = int64_t{first_tile(params.tokens, gqa.log2)} * params.heads >> gqa.log2;
    return tiles * kTileFrags * params.head_dim / kFragSize;
  }

  explicit BackwardWorkspace(const BackwardParams& params) {
    if (!needs_dq_accum(params)) return;
    dq_accum = params.workspace + kCounterBytes / sizeof(float);
    delta = dq_accum + frags(params) * kFragFloats;
  }

  PACKATTN_DEVICE bool accumulates(const Segment& segment) const {
    return dq_accum && segment.length >= kLongDocument;
  }

  // The index in dq_accum of this warp's first fragment of a Q tile.
  template <int kHeadDim>
  static PACKATTN_DEVICE int first_frag(const AttentionParams& params, int offset,
                                        const TileCoords& coords) {
    const int log2 = coords.packed_heads_log2;
    const int index = (coords.first_head >> log2) * first_tile(params.tokens, log2) +
                      first_tile(offset, log2) + (coords.tokens.begin << log2) / kTileRows;
    return (index * kTileFrags + warp_row() / kFragSize) * (kHeadDim / kFragSize);
  }

  float* dq_accum = nullptr;
  float* delta = nullptr;

 private:
  // The index of a document's first Q tile. Each long document gets one spare, for its partial end.
  static __host__ PACKATTN_DEVICE int first_tile(uint32_t offset, int packed_heads_log2) {
    return (offset << packed_heads_log2) / kTileRows + offset / kLongDocument;
  }
};

// The launches before and after the backward kernel, if the call has a dq_accum.
void preprocess(const BackwardParams& params, const CudaDevice& device);
void postprocess(const BackwardParams& params, const CudaDevice& device);

}  // namespace packattn::sm90
