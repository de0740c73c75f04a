// Asynchronous GEMMs by one warpgroup. They are used in this order:
//
//   gemm_begin(c, a);      names every register that the GEMMs use
//   gemm_ab(c, a, b);      issues one; any number may follow
//   ptx::wgmma_commit();
//   gemm_wait<n>(c);       all but the n latest commits have finished, and c may be read
#pragma once

#include "sm90/tile.cuh"

namespace packattn::sm90 {

PACKATTN_DEVICE void pin(AccFragment& frag) {
#pragma unroll
  for (float& x : frag.x) ptx::pin(x);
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
PACKATTN_DEVICE void gemm_begin(Registers&... registers) {
  (pin(registers), ...);
  ptx::wgmma_fence();
}

template <int kPending, typename... Registers>
PACKATTN_DEVICE void gemm_wait(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
}

// c = a b^T. In a narrow step c has fewer columns, and takes only the last rows of b.
template <Element kElement, int kFrags, int kHeadDim>
PACKATTN_DEVICE void gemm_abt(AccFragment (&c)[kFrags],
                              const ptx::Fragment (&a)[kHeadDim / kFragSize], TmaTile<kHeadDim> b) {
#pragma unroll
  for (int k = 0; k < kHeadDim / kFragSize; ++k) {
    ptx::wgmma<kElement>(c, a[k], b.bottom(kFrags).columns(k), k > 0);
  }
}

template <Element kElement, int kFrags, int kHeadDim>
PACKATTN_DEVICE void gemm_abt(AccFragment (&c)[kFrags], TmaTile<kHeadDim> a, TmaTile<kHeadDim> b) {
#pragma unroll
  for (int k = 0; k < kHeadDim / kFragSize; ++k) {
    ptx::wgmma<kElement>(c, a.columns(k), b.bottom(kFrags).columns(k), k > 0);
  }
}

// c += a b, with the padding of b. In a narrow step a has fewer columns, and takes only the last
// rows of b.
template <Element kElement, int kFrags, int kHeadDim>
PACKATTN_DEVICE void gemm_ab(AccFragment (&c)[TmaTile<kHeadDim>::kPaddedFrags],
                             const ptx::Fragment (&a)[kFrags], TmaTile<kHeadDim> b) {
#pragma unroll
  for (int k = 0; k < kFrags; ++k) ptx::wgmma<kElement>(c, a[k], b.bottom(kFrags).rows(k), true);
}

// c = a^T b, or c += a^T b if `accumulate`.
template <Element kElement, int kHeadDim>
PACKATTN_DEVICE void gemm_atb(AccFragment (&c)[TmaTile<kHeadDim>::kPaddedFrags],
                              TmaTile<kTileRows> a, TmaTile<kHeadDim> b, bool accumulate) {
#pragma unroll
  for (int k = 0; k < kTileFrags; ++k) {
    ptx::wgmma<kElement>(c, a.rows(k), b.rows(k), accumulate || k);
  }
}

template <Element kElement, int kFrags>
PACKATTN_DEVICE void round_fragments(ptx::Fragment (&rounded)[kFrags],
                                     const AccFragment (&frags)[kFrags]) {
#pragma unroll
  for (int n = 0; n < kFrags; ++n) rounded[n] = round_fragment<kElement>(frags[n]);
}

}  // namespace packattn::sm90
