// 64 rows of 16-bit elements in shared memory, in the layout that TMA writes and wgmma reads.
//
// A tile is a row of panels, each 64 x 64. In a panel, rows are 128 bytes, and the 16-byte chunk c
// of row r is kept at position c ^ (r % 8). That is the hardware's 128-byte swizzle.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/box.cuh"

namespace packattn::sm90 {

constexpr int kPanelColumns = 64;
constexpr uint32_t kPanelRowBytes = kPanelColumns * kElementBytes;
constexpr uint32_t kPanelBytes = kTileRows * kPanelRowBytes;

template <int kColumns>
struct Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr uint32_t kBytes = kPanels * kPanelBytes;

  uint32_t base;  // a multiple of 1024, where the swizzle starts over

  PACKATTN_DEVICE Tile next(int count = 1) const { return {base + count * kBytes}; }

  // A view of the last `pieces` row pieces.
  PACKATTN_DEVICE Tile bottom(int pieces) const {
    return {base + (kTilePieces - pieces) * kPiece * kPanelRowBytes};
  }

  PACKATTN_DEVICE uint32_t chunk(uint32_t row, uint32_t chunk) const {
    return base + row * kPanelRowBytes + (chunk % 8 ^ row % 8) * 16 + chunk / 8 * kPanelBytes;
  }

  // This lane's address for an ldmatrix or stmatrix of a piece in its warp's rows.
  PACKATTN_DEVICE uint32_t own_piece(int column) const {
    const uint32_t lane = ptx::lane();
    return (chunk(warp_row() + lane % 16, lane / 16) ^ column % 4 * 32) + column / 4 * kPanelBytes;
  }

  // An operand of wgmma: 16 columns of every row, or 16 rows of every column.
  PACKATTN_DEVICE ptx::Descriptor<false> columns(int piece) const {
    return describe<false>(piece / 4 * kPanelBytes + piece % 4 * kPiece * kElementBytes);
  }

  PACKATTN_DEVICE ptx::Descriptor<true> rows(int piece) const {
    return describe<true>(piece * kPiece * kPanelRowBytes);
  }

 private:
  // In units of 16 bytes: the start, the leading offset (to the next panel, which only a transposed
  // operand reaches), and the stride offset (to the next eight rows).
  template <bool kTransposed>
  PACKATTN_DEVICE ptx::Descriptor<kTransposed> describe(uint32_t offset) const {
    constexpr uint32_t kLeading = kPanelBytes / 16, kStride = 8 * kPanelRowBytes / 16;
    constexpr uint32_t kSwizzle128 = 1;
    return {base / 16 + (offset / 16 | kLeading << 16), kStride | kSwizzle128 << 30};
  }
};

// This warp's 16 rows of a tile, as the left operand of a product.
template <int kColumns>
PACKATTN_DEVICE void load_own_rows(ptx::Fragment (&rows)[kColumns / kPiece], Tile<kColumns> tile) {
#pragma unroll
  for (int i = 0; i < kColumns / kPiece; ++i) rows[i] = ptx::load_matrices(tile.own_piece(i));
}

}  // namespace packattn::sm90
