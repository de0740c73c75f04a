// A matrix of 16-bit elements in shared memory, and every way that data enters or leaves one.
//
// Rows are dense, and made of 16-byte chunks. Chunk c of row r is kept at position c ^ (r % 8).
// Each access below touches, at a time, one chunk of eight rows or eight chunks of one row: all 32
// banks.
#pragma once

#include "common/piece.cuh"
#include "ptx/memory.cuh"

namespace packattn::sm80 {

template <int kColumns>
struct Tile {
  static_assert(kColumns % 64 == 0, "a row must span all banks");
  static constexpr int kRowBytes = kColumns * kElementBytes;

  uint32_t base;
  uint32_t first_chunk = 0;

  PACKATTN_DEVICE Tile from_row(int multiple_of_8) const {
    return {base + multiple_of_8 * kRowBytes, first_chunk};
  }

  PACKATTN_DEVICE Tile from_row_piece(int piece) const { return from_row(piece * kPiece); }

  // Columns of the view are added to `piece` without carries, so the two may share no bit.
  PACKATTN_DEVICE Tile from_column_piece(int piece) const {
    return {base, first_chunk ^ 2 * piece};
  }

  // The address of chunk `lane_chunk + chunk` of row `lane_row + row`, where neither sum carries.
  // With constant `row` and `chunk`, all but three bits of them fold into the instruction's offset.
  PACKATTN_DEVICE uint32_t address(uint32_t lane_row, uint32_t lane_chunk, int row,
                                   int chunk) const {
    const uint32_t lane = lane_row * kRowBytes + (lane_chunk ^ first_chunk ^ lane_row % 8) * 16;
    return base + (lane ^ (chunk ^ row) % 8 * 16) + (row * kRowBytes + chunk / 8 * 128);
  }

  // This lane's address for an ldmatrix of piece (row, column), whose second matrix lies below the
  // first, or beside it.
  PACKATTN_DEVICE uint32_t downwards(int row, int column) const {
    const uint32_t lane = ptx::lane();
    return address(lane % 16, lane / 16, row * kPiece, 2 * column);
  }

  PACKATTN_DEVICE uint32_t across(int row, int column) const {
    const uint32_t lane = ptx::lane();
    return address(lane % 8 + lane / 16 * 8, lane / 8 % 2, row * kPiece, 2 * column);
  }
};

// Writes piece (row, column) of `tile`.
template <int kColumns>
PACKATTN_DEVICE void stage(Tile<kColumns> tile, int row, int column, const ptx::Fragment& rounded) {
  const uint32_t lane = ptx::lane();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t chunk = tile.address(lane / 4, 0, row * kPiece + i % 2 * 8, 2 * column + i / 2);
    ptx::store_shared_4(chunk + lane % 4 * 4, rounded.x[i]);
  }
}

// Rounds a row of pieces, times `factor`, into row piece `row` of `tile`.
template <Element kElement, int kColumns, int kCount>
PACKATTN_DEVICE void stage_scaled(Tile<kColumns> tile, int row, Piece (&pieces)[kCount],
                                  PerRow factor) {
  scale_rows(pieces, factor);
#pragma unroll
  for (int column = 0; column < kCount; ++column) {
    stage(tile, row, column, round_piece<kElement>(pieces[column]));
  }
}

// Calls `visit(row, byte, address)` for this lane's share of the chunks in the first `kRows` rows
// and `kDim` columns. Eight lanes take 128 adjacent bytes, so global memory is used in whole lines.
template <int kRows, int kDim, int kColumns, typename Visit>
PACKATTN_DEVICE void for_each_chunk(Tile<kColumns> tile, Visit visit) {
  const uint32_t lane_row = ptx::lane() / 8, lane_chunk = ptx::lane() % 8;
#pragma unroll
  for (int row = 0; row < kRows; row += 4) {
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 8) {
      visit(lane_row + row, lane_chunk * 16 + uint64_t{16} * chunk,
            tile.address(lane_row, lane_chunk, row, chunk));
    }
  }
}

// One warp starts to copy `kRows` rows, from `first` on. Rows from `end` on are not read but filled
// with zeros: a mask alone would let a neighbour's NaN through, since 0 times NaN is NaN.
template <int kRows, int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_rows(Tile<kColumns> tile, const Rows& source, int first, int end) {
  for_each_chunk<kRows, kDim>(tile, [&](int row, uint64_t byte, uint32_t address) {
    ptx::copy_async(address, source[first + row] + byte, first + row < end);
  });
}

// The same for a piece that is skipped, and so left as it was, if it lies wholly past `end`.
template <int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_piece(Tile<kColumns> tile, const Rows& source, int first, int end) {
  if (first < end) load_rows<kPiece, kDim>(tile, source, first, end);
}

// One warp writes `kRows` rows, from `first` on, and leaves out those from `end` on.
template <int kRows, int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void store_rows(const Rows& target, Tile<kColumns> tile, int first, int end) {
  uint4 chunks[kRows * kDim / 256];
  int loaded = 0, stored = 0;
  for_each_chunk<kRows, kDim>(tile, [&](int, uint64_t, uint32_t address) {
    chunks[loaded++] = ptx::load_shared_16(address);
  });
  for_each_chunk<kRows, kDim>(tile, [&](int row, uint64_t byte, uint32_t) {
    if (first + row < end) ptx::store_global_16(target[first + row] + byte, chunks[stored]);
    ++stored;
  });
}

}  // namespace packattn::sm80
