// A matrix of 16-bit elements in shared memory, and every way that data enters or leaves one.
//
// Rows are dense, and made of 16-byte chunks. Chunk c of row r is kept at position c ^ (r % 8).
// Each access below touches, at a time, one chunk of eight rows or eight chunks of one row: all 32
// banks.
#pragma once

#include "common/piece.cuh"
#include "ptx/memory.cuh"

namespace packattn::sm80 {

// One lane's place in a tile, from which every other is an exclusive-or and a constant offset away.
template <int kRowBytes>
struct Cursor {
  uint32_t address;

  // So many rows and chunks further on. Neither step may carry in the lowest three bits.
  PACKATTN_DEVICE uint32_t at(int row, int chunk) const {
    return (address ^ (chunk ^ row) % 8 * 16) + (row * kRowBytes + chunk / 8 * 128);
  }

  PACKATTN_DEVICE uint32_t piece(int row, int column) const { return at(row * kPiece, 2 * column); }
};

template <int kColumns>
struct Tile {
  static_assert(kColumns % 64 == 0, "a row must span all banks");
  static constexpr int kRowBytes = kColumns * kElementBytes;

  uint32_t base;  // a multiple of 1,024, but for the column

  PACKATTN_DEVICE Tile from_row(int multiple_of_8) const {
    return {base + multiple_of_8 * kRowBytes};
  }

  PACKATTN_DEVICE Tile from_row_piece(int piece) const { return from_row(piece * kPiece); }

  // Columns of the view are added to `piece` without carries, so the two may share no bit.
  PACKATTN_DEVICE Tile from_column_piece(int piece) const { return {base ^ 32 * piece}; }

  PACKATTN_DEVICE Cursor<kRowBytes> cursor(uint32_t row, uint32_t chunk, uint32_t byte = 0) const {
    return {(base + row * kRowBytes + byte) ^ (chunk ^ row % 8) * 16};
  }

  // For an ldmatrix whose second matrix lies below the first, or beside it.
  PACKATTN_DEVICE Cursor<kRowBytes> downwards() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane % 16, lane / 16);
  }

  PACKATTN_DEVICE Cursor<kRowBytes> across() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  // For the elements that this lane has in an accumulator.
  PACKATTN_DEVICE Cursor<kRowBytes> accumulator() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane / 4, 0, lane % 4 * 4);
  }
};

// Writes piece (row, column).
template <int kRowBytes>
PACKATTN_DEVICE void stage(Cursor<kRowBytes> cursor, int row, int column,
                           const ptx::Fragment& rounded) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    ptx::store_shared_4(cursor.at(row * kPiece + i % 2 * 8, 2 * column + i / 2), rounded.x[i]);
  }
}

// Rounds a row of pieces, times `factor`, into row piece `row` of `tile`.
template <Element kElement, int kColumns, int kCount>
PACKATTN_DEVICE void stage_scaled(Tile<kColumns> tile, int row, Piece (&pieces)[kCount],
                                  PerRow factor) {
  scale_rows(pieces, factor);
  const auto cursor = tile.accumulator();
#pragma unroll
  for (int column = 0; column < kCount; ++column) {
    stage(cursor, row, column, round_piece<kElement>(pieces[column]));
  }
}

// Calls `visit(row, byte, address)` for this lane's share of the chunks in the first `kRows` rows
// and `kDim` columns. Eight lanes take 128 adjacent bytes, so global memory is used in whole lines.
template <int kRows, int kDim, int kColumns, typename Visit>
PACKATTN_DEVICE void for_each_chunk(Tile<kColumns> tile, Visit visit) {
  const uint32_t lane = ptx::lane(), lane_row = lane / 8, lane_chunk = lane % 8;
  const auto cursor = tile.cursor(lane_row, lane_chunk);
#pragma unroll
  for (int row = 0; row < kRows; row += 4) {
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 8) {
      visit(lane_row + row, lane_chunk * 16 + uint64_t{16} * chunk, cursor.at(row, chunk));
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
    ptx::store_global_16(target[first + row] + byte, chunks[stored++], first + row < end);
  });
}

}  // namespace packattn::sm80
