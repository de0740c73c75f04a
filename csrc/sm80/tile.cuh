// A swizzled tile of 16-bit elements in shared memory, and every copy into or out of one.
//
// A row is a run of 16-byte chunks. Chunk c of row r is kept at position c ^ (r % 8). Each access
// below touches one chunk of eight rows, or eight chunks of one row, so none has a bank conflict.
#pragma once

#include "common/fragment.cuh"
#include "common/rows.cuh"
#include "ptx/memory.cuh"
#include "sm80/unroll.cuh"

namespace packattn::sm80 {

// One lane's shared-memory address, as an instruction takes it: a register plus an immediate.
template <int kOffset>
struct LaneAddress {
  uint32_t base;

  PACKATTN_DEVICE uint32_t address() const { return base + kOffset; }
  PACKATTN_DEVICE uint4 load_chunk() const { return ptx::load_shared_16<kOffset>(base); }
  PACKATTN_DEVICE void store_pair(uint32_t x) const { ptx::store_shared_4<kOffset>(base, x); }
  PACKATTN_DEVICE ptx::Fragment load() const { return ptx::ldmatrix<kOffset>(base); }

  PACKATTN_DEVICE ptx::Fragment load_transposed() const {
    return ptx::ldmatrix_trans<kOffset>(base);
  }

  template <int kByte>
  PACKATTN_DEVICE void load_async(const char* source, Index<kByte>, bool predicate) const {
    ptx::cp_async<kOffset, kByte>(base, source, predicate);
  }
};

// One lane's position in a tile. Every other position is an XOR and an immediate offset away.
template <int kRowBytes>
struct LaneCursor {
  uint32_t address;

  // `kRow` rows and `kChunk` chunks further on. Neither sum may carry out of the lowest three bits.
  template <int kRow, int kChunk>
  PACKATTN_DEVICE LaneAddress<kRow * kRowBytes + kChunk / 8 * 128> at() const {
    return {address ^ (kChunk ^ kRow) % 8 * 16};
  }

  template <int kRow, int kColumn>
  PACKATTN_DEVICE auto frag(Index<kRow>, Index<kColumn>) const {
    return at<kRow * kFragSize, 2 * kColumn>();
  }

  // `frags` fragments to the right, for a run-time count. The sum may not carry.
  PACKATTN_DEVICE LaneCursor moved(int frags) const { return {address ^ 32 * frags}; }
};

template <int kColumns>
struct SwizzledTile {
  static constexpr int kRowBytes = kPaddedColumns<kColumns> * kElementBytes;

  uint32_t base;  // a multiple of 1,024, plus the column offset of a view

  PACKATTN_DEVICE SwizzledTile from_row(int multiple_of_8) const {
    return {base + multiple_of_8 * kRowBytes};
  }

  PACKATTN_DEVICE SwizzledTile from_row_frag(int frag) const { return from_row(frag * kFragSize); }

  // A view from column fragment `frag` on. Its columns are XORed with `frag`, not added to it, so
  // the two may share no bit.
  PACKATTN_DEVICE SwizzledTile from_column_frag(int frag) const { return {base ^ 32 * frag}; }

  PACKATTN_DEVICE LaneCursor<kRowBytes> cursor(uint32_t row, uint32_t chunk,
                                               uint32_t byte = 0) const {
    return {(base + row * kRowBytes + byte) ^ (chunk ^ row % 8) * 16};
  }

  // Cursors for an ldmatrix whose second 8 x 8 matrix lies below the first, or beside it.
  PACKATTN_DEVICE LaneCursor<kRowBytes> downwards() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane % 16, lane / 16);
  }

  PACKATTN_DEVICE LaneCursor<kRowBytes> across() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  // The cursor for this lane's elements of an accumulator fragment.
  PACKATTN_DEVICE LaneCursor<kRowBytes> accumulator() const {
    const uint32_t lane = ptx::lane();
    return cursor(lane / 4, 0, lane % 4 * 4);
  }
};

// Writes the fragment that lies `kColumn` fragments to the right of the cursor.
template <int kRowBytes, int kColumn>
PACKATTN_DEVICE void write_fragment(LaneCursor<kRowBytes> cursor, Index<kColumn>,
                                    const ptx::Fragment& rounded) {
  unroll<4>([&](auto i) {
    cursor.template at<i % 2 * 8, 2 * kColumn + i / 2>().store_pair(rounded.x[i]);
  });
}

// Rounds a row of fragments, and writes it to the first 16 rows of `tile`, `kStride` fragments
// apart.
template <Element kElement, int kStride = 1, int kColumns, int kCount>
PACKATTN_DEVICE void write_fragments(SwizzledTile<kColumns> tile,
                                     const AccFragment (&frags)[kCount]) {
  const auto cursor = tile.accumulator();
  unroll<kCount>([&](auto n) {
    write_fragment(cursor, Index<kStride * n>{}, round_fragment<kElement>(frags[n]));
  });
}

// The same, times `factor`.
template <Element kElement, int kColumns, int kCount>
PACKATTN_DEVICE void write_scaled_fragments(SwizzledTile<kColumns> tile,
                                            AccFragment (&frags)[kCount], PerRow factor) {
  scale_rows(frags, factor);
  write_fragments<kElement>(tile, frags);
}

// Whether this lane's chunk of the line at `byte` is part of a row, and not of its padding.
template <int kHeadDim>
PACKATTN_DEVICE bool is_in_row(int byte, uint32_t lane) {
  constexpr int kBytes = kHeadDim * kElementBytes;
  return byte + 128 <= kBytes || byte + lane % 8 * 16 < kBytes;
}

// Calls `visit(step, byte, chunk)` for this lane's share of the chunks in the first `kRows` rows
// and `kHeadDim` columns. Eight lanes take 128 adjacent bytes, a whole cache line of global memory.
// A chunk lies `step` rows and `byte` bytes past the lane's first, which is in row `lane / 8`.
template <int kRows, int kHeadDim, int kColumns, typename Visit>
PACKATTN_DEVICE void for_each_chunk(SwizzledTile<kColumns> tile, uint32_t lane, Visit visit) {
  constexpr int kLines = kPaddedColumns<kHeadDim> * kElementBytes / 128;
  const auto cursor = tile.cursor(lane / 8, lane % 8);
  unroll<kRows / 4 * kLines>([&](auto i) {
    constexpr int kRow = i / kLines * 4, kLine = i % kLines;
    visit(kRow, Index<128 * kLine>{}, cursor.template at<kRow, 8 * kLine>());
  });
}

// Calls `body(address)`, where `address(step)` is that of row `row + step`, for a multiple of 4.
template <typename Body>
PACKATTN_DEVICE void with_row_addresses(const KeyRows& rows, int row, Body body) {
  body([&](int step) { return rows[row + step]; });
}

// With a GQA group of 1, 2 or 4 those rows have the same head, so only the first needs a division.
template <typename Body>
PACKATTN_DEVICE void with_row_addresses(const QueryRows& rows, int row, Body body) {
  const int tokens_per_step = 4 >> rows.group.shift;
  if (tokens_per_step * rows.group.value != 4) {
    return body([&](int step) { return rows[row + step]; });
  }
  const KeyRows tokens{rows[row], rows.token_stride};
  body([&](int step) { return step ? tokens[step / 4 * tokens_per_step] : tokens.first; });
}

// One warp starts the cp.async of `kRows` rows, from `first` on. Rows from `end` on are not read
// but zero-filled: a mask alone would let a neighbour's NaN through, since 0 times NaN is NaN.
template <int kRows, int kHeadDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_rows(SwizzledTile<kColumns> tile, Rows source, int first, int end) {
  const uint32_t lane = ptx::lane();
  source.first = ptx::advance(source.first, lane % 8, 16);
  const int row = first + lane / 8, rows_left = end - row;
  with_row_addresses(source, row, [&](auto address) {
    for_each_chunk<kRows, kHeadDim>(tile, lane, [&](int step, auto byte, auto chunk) {
      chunk.load_async(address(step), byte, step < rows_left && is_in_row<kHeadDim>(byte, lane));
    });
  });
}

// The same for one row fragment. If it lies wholly past `end`, shared memory is left as it was.
template <int kHeadDim, int kColumns, typename Rows>
PACKATTN_DEVICE void load_frag_rows(SwizzledTile<kColumns> tile, const Rows& source, int first,
                                    int end) {
  if (first < end) load_rows<kFragSize, kHeadDim>(tile, source, first, end);
}

// One warp stores `kRows` rows to global memory, from `first` on, except those from `end` on.
template <int kRows, int kHeadDim, int kColumns, typename Rows>
PACKATTN_DEVICE void store_rows(Rows target, SwizzledTile<kColumns> tile, int first, int end) {
  uint4 chunks[kRows * kPaddedColumns<kHeadDim> / 256];
  int loaded = 0, stored = 0;
  const uint32_t lane = ptx::lane();
  target.first = ptx::advance(target.first, lane % 8, 16);
  for_each_chunk<kRows, kHeadDim>(
      tile, lane, [&](int, int, auto chunk) { chunks[loaded++] = chunk.load_chunk(); });
  const int row = first + lane / 8, rows_left = end - row;
  for_each_chunk<kRows, kHeadDim>(tile, lane, [&](int step, int byte, auto) {
    ptx::store_global_16(target[row + step] + byte, chunks[stored++],
                         step < rows_left && is_in_row<kHeadDim>(byte, lane));
  });
}

}  // namespace packattn::sm80
