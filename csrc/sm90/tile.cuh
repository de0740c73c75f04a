// 64 rows of 16-bit elements in shared memory, in the layout that TMA writes and wgmma reads.
//
// A tile is a row of panels, each 64 x 64. In a panel, rows are 128 bytes, and the 16-byte chunk c
// of row r is kept at position c ^ (r % 8). That is the hardware's 128-byte swizzle.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/tile_coords.cuh"

namespace packattn::sm90 {

constexpr int kPanelColumns = 64;
constexpr uint32_t kPanelRowBytes = kPanelColumns * kElementBytes;
constexpr uint32_t kPanelBytes = kTileRows * kPanelRowBytes;

template <int kColumns>
struct TmaTile {
  static constexpr int kPanels = kPaddedColumns<kColumns> / kPanelColumns;
  static constexpr int kPaddedFrags = kPaddedColumns<kColumns> / kFragSize;
  static constexpr uint32_t kBytes = kPanels * kPanelBytes;

  uint32_t base;  // a multiple of 1024, where the swizzle starts over

  PACKATTN_DEVICE TmaTile next(int count = 1) const { return {base + count * kBytes}; }

  // A view of the last `frags` row fragments.
  PACKATTN_DEVICE TmaTile bottom(int frags) const {
    return {base + (kTileFrags - frags) * kFragSize * kPanelRowBytes};
  }

  PACKATTN_DEVICE uint32_t chunk(uint32_t row, uint32_t chunk) const {
    return base + row * kPanelRowBytes + (chunk % 8 ^ row % 8) * 16 + chunk / 8 * kPanelBytes;
  }

  // This lane's address for an ldmatrix or stmatrix of column fragment `column` in its warp's rows.
  PACKATTN_DEVICE uint32_t own_frag(int column) const {
    const uint32_t lane = ptx::lane();
    return (chunk(warp_row() + lane % 16, lane / 16) ^ column % 4 * 32) + column / 4 * kPanelBytes;
  }

  // The wgmma operand for one K step: 16 columns of every row, or 16 rows of every column.
  PACKATTN_DEVICE ptx::SmemDescriptor<false> columns(int frag) const {
    return describe<false>(frag / 4 * kPanelBytes + frag % 4 * kFragSize * kElementBytes);
  }

  PACKATTN_DEVICE ptx::SmemDescriptor<true> rows(int frag) const {
    return describe<true>(frag * kFragSize * kPanelRowBytes);
  }

 private:
  // In units of 16 bytes: the start, the leading offset (to the next panel, which only a transposed
  // operand reaches), and the stride offset (to the next eight rows).
  template <bool kTransposed>
  PACKATTN_DEVICE ptx::SmemDescriptor<kTransposed> describe(uint32_t offset) const {
    constexpr uint32_t kLeading = kPanelBytes / 16, kStride = 8 * kPanelRowBytes / 16;
    constexpr uint32_t kSwizzle128 = 1;
    return {base / 16 + (offset / 16 | kLeading << 16), kStride | kSwizzle128 << 30};
  }
};

// Loads this warp's 16 rows of a tile into registers, as the A operand of a GEMM.
template <int kColumns>
PACKATTN_DEVICE void load_own_rows(ptx::Fragment (&rows)[kColumns / kFragSize],
                                   TmaTile<kColumns> tile) {
#pragma unroll
  for (int i = 0; i < kColumns / kFragSize; ++i) rows[i] = ptx::ldmatrix(tile.own_frag(i));
}

}  // namespace packattn::sm90
