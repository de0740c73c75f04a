// GEMMs by one warp, with sizes counted in 16 x 16 fragments. An operand is a function from (row,
// column), each an `Index`, to a fragment.
#pragma once

#include "sm80/tile.cuh"

namespace packattn::sm80 {

template <int kColumns>
PACKATTN_DEVICE auto operand_a(SwizzledTile<kColumns> tile) {
  return [cursor = tile.downwards()](auto m, auto k) { return cursor.frag(m, k).load(); };
}

template <int kCount>
PACKATTN_DEVICE auto operand_a(const ptx::Fragment (&row)[kCount]) {
  return [&](int, int k) { return row[k]; };
}

template <int kColumns>
PACKATTN_DEVICE auto operand_a_transposed(SwizzledTile<kColumns> tile) {
  return [cursor = tile.across()](auto m, auto k) { return cursor.frag(k, m).load_transposed(); };
}

template <int kColumns>
PACKATTN_DEVICE auto operand_b(SwizzledTile<kColumns> tile) {
  return
      [cursor = tile.downwards()](auto k, auto n) { return cursor.frag(k, n).load_transposed(); };
}

template <int kColumns>
PACKATTN_DEVICE auto operand_b_transposed(SwizzledTile<kColumns> tile) {
  return [cursor = tile.across()](auto k, auto n) { return cursor.frag(n, k).load(); };
}

template <Element kElement>
PACKATTN_DEVICE void mma_fragment(AccFragment& c, const ptx::Fragment& a, const ptx::Fragment& b) {
  ptx::mma<kElement>(c.x, a, b.x);
  ptx::mma<kElement>(c.x + 4, a, b.x + 2);
}

// c += a b, with M, N and K of `kM`, `kN` and `kK` fragments. Each fragment is loaded once.
template <Element kElement, int kK, int kM, int kN, typename OperandA, typename OperandB>
PACKATTN_DEVICE void gemm(AccFragment (&c)[kM][kN], OperandA a, OperandB b) {
  unroll<kK>([&](auto k) {
    ptx::Fragment column[kM];
    unroll<kM>([&](auto m) { column[m] = a(m, k); });
    unroll<kN>([&](auto n) {
      const ptx::Fragment fragment = b(k, n);
#pragma unroll
      for (int m = 0; m < kM; ++m) mma_fragment<kElement>(c[m][n], column[m], fragment);
    });
  });
}

// The same for an M of one fragment. Left alone, ptxas loads so many fragments ahead that it
// spills. It moves no load across a __syncwarp, which costs nothing in a converged warp.
template <Element kElement, int kK, int kCount, typename OperandA, typename OperandB>
PACKATTN_DEVICE void gemm_row(AccFragment (&c)[kCount], OperandA a, OperandB b) {
  unroll<kK>([&](auto k) {
    if (kK > 1 && k % 2 == 0) __syncwarp();
    const ptx::Fragment fragment = a(Index<0>{}, k);
    unroll<kCount>([&](auto n) { mma_fragment<kElement>(c[n], fragment, b(k, n)); });
  });
}

// Calls `body` with a count from 1 to 4 as a constant. One branch to straight-line code lets ptxas
// interleave the fragments' dependent instructions, which a branch for each fragment would not.
template <typename Body>
PACKATTN_DEVICE void with_count(int count, Body body) {
  if (count > 2) return count > 3 ? body(Constant<4>{}) : body(Constant<3>{});
  return count > 1 ? body(Constant<2>{}) : body(Constant<1>{});
}

// c += a times the first 16 rows of `tile`.
template <Element kElement, int kCount, int kColumns>
PACKATTN_DEVICE void gemm_k16(AccFragment (&c)[kCount], const ptx::Fragment& a,
                              SwizzledTile<kColumns> tile) {
  gemm_row<kElement, 1>(c, [&](int, int) { return a; }, operand_b(tile));
}

}  // namespace packattn::sm80
