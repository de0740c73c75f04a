// The backward's scratch memory. With a fixed order of sums it is the ticket counter alone.
// Otherwise long documents also have their delta there, and a float32 dQ that their jobs add to.
//
//   counter   kCounterBytes
//   sums      [bundles of all key heads, boxes, 4 warps, 16 x dim]   without the scale
//   delta     [heads, tokens]
#pragma once

#include "common/workspace.cuh"
#include "sm90/box.cuh"
#include "sm90/kernels.h"

namespace packattn::sm90 {

// A warp's sums lie as it holds them, [piece][elements 0 to 3, 4 to 7][lane], so that shared memory
// is written without conflicts. TMA sees them as a matrix with one piece in each row.
constexpr int kPieceFloats = kPiece * kPiece;

PACKATTN_DEVICE int vector_index(int piece, int part) {
  return (2 * piece + part) * 32 + ptx::lane();
}

class Workspace {
 public:
  static int64_t bytes(const Problem& problem) {
    if (!uses_workspace(problem)) return kCounterBytes;
    const int64_t floats = pieces(problem) * kPieceFloats + problem.heads * problem.tokens;
    return kCounterBytes + floats * sizeof(float);
  }

  static int64_t pieces(const Problem& problem) {
    const Fold fold(problem.group.value);
    const int64_t boxes =
        int64_t{first_box(problem.tokens, fold.log2)} * problem.heads >> fold.log2;
    return boxes * kTilePieces * problem.dim / kPiece;
  }

  explicit Workspace(const Backward& problem) {
    if (!uses_workspace(problem)) return;
    sums = problem.workspace + kCounterBytes / sizeof(float);
    delta = sums + pieces(problem) * kPieceFloats;
  }

  PACKATTN_DEVICE bool holds(const Slot& slot) const {
    return sums && slot.length >= kLongDocument;
  }

  // The first of this warp's pieces of a box.
  template <int kDim>
  static PACKATTN_DEVICE int first_piece(const Problem& problem, int offset, const Box& box) {
    const int log2 = box.fold_log2;
    const int index = (box.first_head >> log2) * first_box(problem.tokens, log2) +
                      first_box(offset, log2) + (box.tokens.begin << log2) / kTileRows;
    return (index * kTilePieces + warp_row() / kPiece) * (kDim / kPiece);
  }

  float* sums = nullptr;
  float* delta = nullptr;

 private:
  // Boxes are numbered as tiles are: each long document gets one to spare, for its short end.
  static __host__ PACKATTN_DEVICE int first_box(uint32_t offset, int fold_log2) {
    return (offset << fold_log2) / kTileRows + offset / kLongDocument;
  }
};

// The launches before and after the backward's own, if there are sums.
void start_sums(const Backward& problem, const Device& device);
void finish_sums(const Backward& problem, const Device& device);

}  // namespace packattn::sm90
