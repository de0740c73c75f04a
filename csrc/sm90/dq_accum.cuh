// The layout of a Q tile in dq_accum, the float32 dQ that the work tiles of a long document add to.
//
// A warp's 16 rows have its register layout, [fragment][elements 0 to 3, 4 to 7][lane], so staging
// them has no bank conflicts. To TMA, dq_accum is a matrix with one fragment in each row.
#pragma once

#include "common/backward_workspace.cuh"
#include "sm90/tile_coords.cuh"

namespace packattn::sm90 {

constexpr int kFragFloats = kFragSize * kFragSize;

PACKATTN_DEVICE int vector_index(int frag, int vector) {
  return (2 * frag + vector) * 32 + ptx::lane();
}

// The index in dq_accum of this warp's first fragment of a Q tile.
template <int kHeadDim>
PACKATTN_DEVICE int first_accum_frag(const BackwardWorkspace& workspace, int offset,
                                     const TileCoords& coords) {
  const QTiling& q = workspace.split.q;
  const int tile = workspace.accum_tile(coords.first_head / q.packed_heads, offset) +
                   q.tiles_of(coords.tokens).begin;
  return (tile * kTileFrags + warp_row() / kFragSize) * (kHeadDim / kFragSize);
}

// Rounds dq_accum into dQ.
void postprocess(const BackwardParams& params, const BackwardWorkspace& workspace, PackGqa gqa,
                 const CudaDevice& device);

}  // namespace packattn::sm90
