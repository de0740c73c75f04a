// The layout of dq_accum, the float32 dQ that the blocks of a long document add to with atomics. It
// is an array of records, each for 16 query rows.
#pragma once

#include "common/backward_workspace.cuh"
#include "common/rows.cuh"
#include "common/softmax.cuh"
#include "sm80/unroll.cuh"

namespace packattn::sm80 {

// dQ is kept in the accumulator's register layout, so each atomic of a warp covers one cache line.
template <int kHeadDim>
struct DqAccumRecord {
  float d_q[kHeadDim / kFragSize][8][32];  // [fragment][element][lane], without the scale
};

// The records of a long document, to be indexed by row fragment.
template <int kHeadDim>
PACKATTN_DEVICE DqAccumRecord<kHeadDim>* records_of(const BackwardWorkspace& workspace,
                                                    const SegmentRows<kHeadDim>& rows) {
  return reinterpret_cast<DqAccumRecord<kHeadDim>*>(workspace.dq_accum) +
         int64_t{workspace.accum_tile(rows.kv_head, rows.segment.offset)} * (kTileRows / kFragSize);
}

// The two functions below are called by one warp.
template <int kHeadDim>
PACKATTN_DEVICE void add_to_record(DqAccumRecord<kHeadDim>& record, int column,
                                   const AccFragment& frag) {
  float* const accum = record.d_q[column][0] + ptx::lane();
  unroll<8>([&](auto e) { ptx::atomic_add<e * sizeof(record.d_q[0][0])>(accum, frag.x[e]); });
}

// Scales and rounds a record into dQ. Elements e and e + 1 of a quad are eight adjacent columns, so
// two loads of 16 bytes make one store of 16.
template <Element kElement, int kHeadDim>
PACKATTN_DEVICE void convert_record(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                                    const DqAccumRecord<kHeadDim>& record, int first_row) {
  const int quad = ptx::lane() / 4, quad_lane = ptx::lane() % 4;
  const auto pack = [&](float low, float high) {
    return ptx::pack<kElement>(low * params.scale, high * params.scale);
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + AccFragment::row(half);
    if (row >= rows.document().end) return;
    uint4 chunks[kHeadDim / 32];
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) {
      const auto* accum = &record.d_q[2 * i + quad_lane / 2][quad_lane % 2 * 4 + 2 * half];
      const float4 even = __ldg(reinterpret_cast<const float4*>(accum[0]) + quad);
      const float4 odd = __ldg(reinterpret_cast<const float4*>(accum[1]) + quad);
      chunks[i] = {pack(even.x, odd.x), pack(even.y, odd.y), pack(even.z, odd.z),
                   pack(even.w, odd.w)};
    }
    char* const target = rows.queries(params.d_q)[row] + quad_lane * 16;
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) ptx::store_global_16(target + i * 64, chunks[i]);
  }
}

}  // namespace packattn::sm80
