// Loads a tile by TMA without reading one byte outside its document.
//
// TMA checks bounds against the tensor, and knows nothing of documents. With a plain map of the
// pack, a partial tile would bring in the next document's rows, and their NaN would survive any
// mask. So the token axis is in the tensor map twice, with the same stride:
//
//   axis   column     head    token              start        batch
//   size   head_dim   heads   tokens of a tile   row_length   batch
//
// and a box reads start + token. For n real tokens in a tile of T, `token` runs from n - T up to n.
// Negative coordinates are out of bounds, so they arrive as zeros. The rest are the n tokens.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/tensor_map.h"
#include "sm90/tile.cuh"

namespace packattn::sm90 {

inline CUtensorMap make_q_map(const AttentionParams& params, const StridedTensor& x, PackGqa gqa) {
  return make_input_map(params, x, params.heads, gqa.packed_heads, gqa.tile_tokens);
}

inline CUtensorMap make_kv_map(const AttentionParams& params, const StridedTensor& x) {
  return make_input_map(params, x, params.kv_heads, 1, kTileRows);
}

// What the barrier counts for a Q tile, even a partial one. TMA leaves the gap as it was.
template <int kHeadDim>
PACKATTN_DEVICE uint32_t q_tile_bytes(const PackGqa& gqa) {
  return gqa.tile_rows * (TmaTile<kHeadDim>::kBytes / kTileRows);
}

// Where a document starts in [batch, row_length], and the loads of its tiles.
class TmaSource {
 public:
  PACKATTN_DEVICE TmaSource(const AttentionParams& params, int offset)
      : batch_(offset / params.row_length), start_(offset % params.row_length) {}

  // Called by one thread.
  template <int kHeadDim>
  PACKATTN_DEVICE void load(TmaTile<kHeadDim> tile, const CUtensorMap& map,
                            const TileCoords& coords, ptx::MbarrierPtr full_barrier) const {
    const int first_token = coords.token(0) - coords.tokens.begin;
#pragma unroll
    for (int panel = 0; panel < TmaTile<kHeadDim>::kPanels; ++panel) {
      ptx::tma_load(tile.base + panel * kPanelBytes, map,
                    {panel * kPanelColumns, coords.first_head, first_token,
                     start_ + coords.tokens.begin, batch_},
                    full_barrier);
    }
  }

  // Loads a tile of K, and the tile of V after it, into the pipeline's next stage.
  template <int kHeadDim, typename Pipeline, typename Maps>
  PACKATTN_DEVICE void load_kv(Pipeline& pipeline, const Maps& maps, Range keys,
                               int kv_head) const {
    pipeline.produce_tma(2 * TmaTile<kHeadDim>::kBytes, [&](auto stage) {
      const TmaTile<kHeadDim> k{stage.data()};
      load(k, maps.k, {keys, kv_head}, stage.full());
      load(k.next(), maps.v, {keys, kv_head}, stage.full());
    });
  }

 private:
  int batch_, start_;
};

}  // namespace packattn::sm90
