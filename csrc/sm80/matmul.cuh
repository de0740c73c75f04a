// Matrix products by one warp, counted in pieces. An operand maps (row, column), each an
// `Index`, to a fragment.
#pragma once

#include "sm80/tile.cuh"

namespace packattn::sm80 {

template <int kColumns>
PACKATTN_DEVICE auto left(Tile<kColumns> tile) {
  return [cursor = tile.downwards()](auto m, auto k) { return cursor.piece(m, k).load(); };
}

template <int kCount>
PACKATTN_DEVICE auto left(const ptx::Fragment (&row)[kCount]) {
  return [&](int, int k) { return row[k]; };
}

template <int kColumns>
PACKATTN_DEVICE auto left_transposed(Tile<kColumns> tile) {
  return [cursor = tile.across()](auto m, auto k) { return cursor.piece(k, m).load_transposed(); };
}

template <int kColumns>
PACKATTN_DEVICE auto right(Tile<kColumns> tile) {
  return
      [cursor = tile.downwards()](auto k, auto n) { return cursor.piece(k, n).load_transposed(); };
}

template <int kColumns>
PACKATTN_DEVICE auto right_transposed(Tile<kColumns> tile) {
  return [cursor = tile.across()](auto k, auto n) { return cursor.piece(n, k).load(); };
}

template <Element kElement>
PACKATTN_DEVICE void multiply_piece(Piece& c, const ptx::Fragment& a, const ptx::Fragment& b) {
  ptx::mma<kElement>(c.x, a, b.x);
  ptx::mma<kElement>(c.x + 4, a, b.x + 2);
}

// c += a b, over a depth of `kK` pieces. Each fragment is fetched once.
template <Element kElement, int kK, int kM, int kN, typename Left, typename Right>
PACKATTN_DEVICE void multiply(Piece (&c)[kM][kN], Left a, Right b) {
  unroll<kK>([&](auto k) {
    ptx::Fragment column[kM];
    unroll<kM>([&](auto m) { column[m] = a(m, k); });
    unroll<kN>([&](auto n) {
      const ptx::Fragment fragment = b(k, n);
#pragma unroll
      for (int m = 0; m < kM; ++m) multiply_piece<kElement>(c[m][n], column[m], fragment);
    });
  });
}

// The same for a single row. ptxas moves no load across a __syncwarp, which costs nothing in a
// whole warp; left alone, it fetches so many fragments ahead that it spills.
template <Element kElement, int kK, int kCount, typename Left, typename Right>
PACKATTN_DEVICE void multiply_row(Piece (&c)[kCount], Left a, Right b) {
  unroll<kK>([&](auto k) {
    if (kK > 1 && k % 2 == 0) __syncwarp();
    const ptx::Fragment fragment = a(Index<0>{}, k);
    unroll<kCount>([&](auto n) { multiply_piece<kElement>(c[n], fragment, b(k, n)); });
  });
}

// Calls `body` with a count from 1 to 4 as a constant. One branch to straight code keeps the
// pieces' chains of dependent instructions interleaved, which a branch for each piece would not.
template <typename Body>
PACKATTN_DEVICE void with_count(int count, Body body) {
  if (count > 2) return count > 3 ? body(Constant<4>{}) : body(Constant<3>{});
  return count > 1 ? body(Constant<2>{}) : body(Constant<1>{});
}

// c += weights times the first 16 rows of `tile`.
template <Element kElement, int kCount, int kColumns>
PACKATTN_DEVICE void add_weighted_rows(Piece (&c)[kCount], const ptx::Fragment& weights,
                                       Tile<kColumns> tile) {
  multiply_row<kElement, 1>(c, [&](int, int) { return weights; }, right(tile));
}

}  // namespace packattn::sm80
