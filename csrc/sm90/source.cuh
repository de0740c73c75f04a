// Loading a box by TMA without reading one byte outside it.
//
// TMA checks bounds against the tensor, and knows nothing of documents. With a map over the pack, a
// short box would bring in the next document's rows, and their NaN would survive any mask. So the
// token axis is in the map twice, with the same stride:
//
//   axis    column   head    step               start        row
//   size    dim      heads   tokens of a tile   row_length   rows
//
// and a box reads token start + step. For n tokens of a tile's T, the steps run from n - T up to n.
// The negative ones are out of bounds, so they arrive as zeros, and the rest end with the box.
#pragma once

#include "common/work.cuh"
#include "ptx/tma.cuh"
#include "sm90/tensor_map.h"
#include "sm90/tile.cuh"

namespace packattn::sm90 {

inline CUtensorMap map_queries(const Problem& problem, const Strided& x, Fold fold) {
  return map_input(problem, x, problem.heads, fold.heads(), fold.tile_tokens());
}

inline CUtensorMap map_keys(const Problem& problem, const Strided& x) {
  return map_input(problem, x, problem.kv_heads, 1, kTileRows);
}

// Where a document starts in [rows, row_length].
class Source {
 public:
  PACKATTN_DEVICE Source(const Problem& problem, const Slot& slot)
      : row_(slot.offset / problem.row_length), start_(slot.offset % problem.row_length) {}

  // Called by one thread. The whole tile's bytes land, however short the box.
  template <int kDim>
  PACKATTN_DEVICE void load(Tile<kDim> tile, const CUtensorMap& map, const Box& box,
                            ptx::Mbarrier landed) const {
    const int first_step = box.token(0) - box.tokens.begin;
#pragma unroll
    for (int panel = 0; panel < Tile<kDim>::kPanels; ++panel) {
      ptx::load_box(
          tile.base + panel * kPanelBytes, map,
          {panel * kPanelColumns, box.first_head, first_step, start_ + box.tokens.begin, row_},
          landed);
    }
  }

  // Queues a tile of K and, after it in the same buffer, the tile of V.
  template <int kDim, typename Ring, typename Maps>
  PACKATTN_DEVICE void load_keys(Ring& ring, const Maps& maps, Range keys, int kv_head) const {
    ring.fill(2 * Tile<kDim>::kBytes, [&](auto buffer) {
      const Tile<kDim> k{buffer.data()};
      load(k, maps.k, {keys, kv_head}, buffer.full());
      load(k.next(), maps.v, {keys, kv_head}, buffer.full());
    });
  }

 private:
  int row_, start_;
};

}  // namespace packattn::sm90
