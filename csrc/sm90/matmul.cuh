// Matrix products by one warpgroup. They run in the background:
//
//   begin_products(c, a);   every register that the products use
//   start_...(c, a, b);     any number
//   ptx::wgmma_commit();
//   await_products<n>(c);   all but the n latest commits are over, and c may be read
#pragma once

#include "sm90/tile.cuh"

namespace packattn::sm90 {

PACKATTN_DEVICE void pin(Piece& piece) {
#pragma unroll
  for (float& x : piece.x) ptx::pin(x);
}

PACKATTN_DEVICE void pin(ptx::Fragment& fragment) {
#pragma unroll
  for (uint32_t& x : fragment.x) ptx::pin(x);
}

template <typename T, int kCount>
PACKATTN_DEVICE void pin(T (&array)[kCount]) {
#pragma unroll
  for (T& entry : array) pin(entry);
}

template <typename... Registers>
PACKATTN_DEVICE void begin_products(Registers&... registers) {
  (pin(registers), ...);
  ptx::wgmma_fence();
}

template <int kPending, typename... Registers>
PACKATTN_DEVICE void await_products(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
}

// c = a b^T, with as many of the last rows of b as c has columns.
template <Element kElement, int kPieces, int kDim>
PACKATTN_DEVICE void start_dots(Piece (&c)[kPieces], const ptx::Fragment (&a)[kDim / kPiece],
                                Tile<kDim> b) {
#pragma unroll
  for (int k = 0; k < kDim / kPiece; ++k) {
    ptx::wgmma<kElement>(c, a[k], b.bottom(kPieces).columns(k), k > 0);
  }
}

template <Element kElement, int kPieces, int kDim>
PACKATTN_DEVICE void start_dots(Piece (&c)[kPieces], Tile<kDim> a, Tile<kDim> b) {
#pragma unroll
  for (int k = 0; k < kDim / kPiece; ++k) {
    ptx::wgmma<kElement>(c, a.columns(k), b.bottom(kPieces).columns(k), k > 0);
  }
}

// c += a b, with as many of the last rows of b as a has columns.
template <Element kElement, int kPieces, int kDim>
PACKATTN_DEVICE void start_weighted_sum(Piece (&c)[kDim / kPiece],
                                        const ptx::Fragment (&a)[kPieces], Tile<kDim> b) {
#pragma unroll
  for (int k = 0; k < kPieces; ++k) ptx::wgmma<kElement>(c, a[k], b.bottom(kPieces).rows(k), true);
}

// c = a^T b, or c += a^T b if `keep`.
template <Element kElement, int kDim>
PACKATTN_DEVICE void start_transposed_sum(Piece (&c)[kDim / kPiece], Tile<kTileRows> a,
                                          Tile<kDim> b, bool keep) {
#pragma unroll
  for (int k = 0; k < kTilePieces; ++k) ptx::wgmma<kElement>(c, a.rows(k), b.rows(k), keep || k);
}

template <Element kElement, int kPieces>
PACKATTN_DEVICE void round_pieces(ptx::Fragment (&rounded)[kPieces],
                                  const Piece (&pieces)[kPieces]) {
#pragma unroll
  for (int n = 0; n < kPieces; ++n) rounded[n] = round_piece<kElement>(pieces[n]);
}

}  // namespace packattn::sm90
