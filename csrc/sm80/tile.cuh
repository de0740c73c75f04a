// A matrix of 16-bit elements in shared memory, and every way that data enters or leaves one.
//
// Rows are dense, and made of 16-byte chunks. Chunk c of row r is kept at position c ^ (r % 8).
// Each access below touches, at a time, one chunk of eight rows or eight chunks of one row: all 32
// banks.
#pragma once

#include "common/piece.cuh"
#include "common/rows.cuh"
#include "common/unroll.cuh"
#include "ptx/memory.cuh"

namespace packattn::sm80 {

// One lane's address, as an instruction takes it: a register and a constant.
template <int kOffset>
struct Place {
  uint32_t base;

  PACKATTN_DEVICE uint32_t address() const { return base + kOffset; }
  PACKATTN_DEVICE uint4 load_chunk() const { return ptx::load_shared_16<kOffset>(base); }
  PACKATTN_DEVICE void store_pair(uint32_t x) const { ptx::store_shared_4<kOffset>(base, x); }
  PACKATTN_DEVICE ptx::Fragment load() const { return ptx::load_matrices<kOffset>(base); }

  PACKATTN_DEVICE ptx::Fragment load_transposed() const {
    return ptx::load_matrices_transposed<kOffset>(base);
  }

  template <int kByte>
  PACKATTN_DEVICE void request_chunk(const char* source, Index<kByte>, bool present) const {
    ptx::copy_async<kOffset, kByte>(base, source, present);
  }
};

// One lane's place in a tile, from which every other is an exclusive-or and a constant offset away.
template <int kRowBytes>
struct Cursor {
  uint32_t address;

  // So many rows and chunks further on. Neither step may carry in the lowest three bits.
  template <int kRow, int kChunk>
  PACKATTN_DEVICE Place<kRow * kRowBytes + kChunk / 8 * 128> at() const {
    return {address ^ (kChunk ^ kRow) % 8 * 16};
  }

  template <int kRow, int kColumn>
  PACKATTN_DEVICE auto piece(Index<kRow>, Index<kColumn>) const {
    return at<kRow * kPiece, 2 * kColumn>();
  }

  // So many pieces to the right, with no carry, for a number that need not be a constant.
  PACKATTN_DEVICE Cursor moved(int pieces) const { return {address ^ 32 * pieces}; }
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

// Writes piece `kColumn` of the cursor's row.
template <int kRowBytes, int kColumn>
PACKATTN_DEVICE void stage(Cursor<kRowBytes> cursor, Index<kColumn>, const ptx::Fragment& rounded) {
  unroll<4>([&](auto i) {
    cursor.template at<i % 2 * 8, 2 * kColumn + i / 2>().store_pair(rounded.x[i]);
  });
}

// Rounds a row of pieces into the first 16 rows of `tile`.
template <Element kElement, int kColumns, int kCount>
PACKATTN_DEVICE void stage_row(Tile<kColumns> tile, const Piece (&pieces)[kCount]) {
  const auto cursor = tile.accumulator();
  unroll<kCount>([&](auto n) { stage(cursor, n, round_piece<kElement>(pieces[n])); });
}

// The same, times `factor`.
template <Element kElement, int kColumns, int kCount>
PACKATTN_DEVICE void stage_scaled(Tile<kColumns> tile, Piece (&pieces)[kCount], PerRow factor) {
  scale_rows(pieces, factor);
  stage_row<kElement>(tile, pieces);
}

// Calls `visit(step, byte, place)` for this lane's share of the chunks in the first `kRows` rows
// and `kDim` columns. Eight lanes take 128 adjacent bytes, so global memory is used in whole lines.
// The chunk lies `step` rows and `byte` bytes past the lane's first, which is in row `lane / 8`.
template <int kRows, int kDim, int kColumns, typename Visit>
PACKATTN_DEVICE void for_each_chunk(Tile<kColumns> tile, uint32_t lane, Visit visit) {
  constexpr int kLines = kDim * kElementBytes / 128;
  const auto cursor = tile.cursor(lane / 8, lane % 8);
  unroll<kRows / 4 * kLines>([&](auto i) {
    constexpr int kRow = i / kLines * 4, kLine = i % kLines;
    visit(kRow, Index<128 * kLine>{}, cursor.template at<kRow, 8 * kLine>());
  });
}

// Calls `body` with a function from a multiple of 4 to the address of the row so far past `row`.
template <typename Body>
PACKATTN_DEVICE void with_steps(const KeyRows& rows, int row, Body body) {
  body([&](int step) { return rows[row + step]; });
}

// In a group of 1, 2 or 4 those rows have the same head, so only the first needs a division.
template <typename Body>
PACKATTN_DEVICE void with_steps(const QueryRows& rows, int row, Body body) {
  const int tokens_a_step = 4 >> rows.group.shift;
  if (tokens_a_step * rows.group.value != 4)
    return body([&](int step) { return rows[row + step]; });
  const KeyRows tokens{rows[row], rows.token_stride};
  body([&](int step) { return step ? tokens[step / 4 * tokens_a_step] : tokens.first; });
}

// One warp starts to copy `kRows` rows, from `first` on. Rows from `end` on are not read but filled
// with zeros: a mask alone would let a neighbour's NaN through, since 0 times NaN is NaN.
template <int kRows, int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_rows(Tile<kColumns> tile, Rows source, int first, int end) {
  const uint32_t lane = ptx::lane();
  source.first = ptx::advance(source.first, lane % 8, 16);
  const int row = first + lane / 8, rows_left = end - row;
  with_steps(source, row, [&](auto address) {
    for_each_chunk<kRows, kDim>(tile, lane, [&](int step, auto byte, auto place) {
      place.request_chunk(address(step), byte, step < rows_left);
    });
  });
}

// The same for a piece that is skipped, and so left as it was, if it lies wholly past `end`.
template <int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_piece(Tile<kColumns> tile, const Rows& source, int first, int end) {
  if (first < end) load_rows<kPiece, kDim>(tile, source, first, end);
}

// One warp writes `kRows` rows, from `first` on, and leaves out those from `end` on.
template <int kRows, int kDim, int kColumns, typename Rows>
PACKATTN_DEVICE void store_rows(Rows target, Tile<kColumns> tile, int first, int end) {
  uint4 chunks[kRows * kDim / 256];
  int loaded = 0, stored = 0;
  const uint32_t lane = ptx::lane();
  target.first = ptx::advance(target.first, lane % 8, 16);
  for_each_chunk<kRows, kDim>(tile, lane,
                              [&](int, int, auto place) { chunks[loaded++] = place.load_chunk(); });
  const int row = first + lane / 8, rows_left = end - row;
  for_each_chunk<kRows, kDim>(tile, lane, [&](int step, int byte, auto) {
    ptx::store_global_16(target[row + step] + byte, chunks[stored++], step < rows_left);
  });
}

}  // namespace packattn::sm80
