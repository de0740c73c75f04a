// The layout of dq_accum, the float32 dQ that the blocks of a long document add to with atomics. It
// is an array of records, each for 16 query rows.
#pragma once

#include "common/dq_accum.h"
#include "common/rows.cuh"
#include "common/softmax.cuh"
#include "sm80/unroll.cuh"

namespace packattn::sm80 {

PACKATTN_DEVICE bool is_long(const BackwardParams& params, const Segment& segment) {
  return params.workspace && segment.length >= kLongDocument;
}

// What the softmax backward needs to know about a row.
struct alignas(16) RowStats {
  PerRow lse_log2, delta;
};

// dQ is kept in the accumulator's register layout, so each atomic of a warp covers one cache line.
template <int kHeadDim>
struct DqAccumRecord {
  float d_q[kHeadDim / kFragSize][8][32];  // [fragment][element][lane], without the scale
  RowStats stats[8];                       // [quad]
};

// The index of a document's first record. Each long document gets one spare, for its partial end.
__host__ PACKATTN_DEVICE int64_t first_record(const AttentionParams& params, uint32_t offset) {
  return offset * params.group.value / kFragSize + offset / kLongDocument;
}

inline int64_t dq_accum_bytes(const AttentionParams& params) {
  const int64_t record =
      params.head_dim == 64 ? sizeof(DqAccumRecord<64>) : sizeof(DqAccumRecord<128>);
  return params.kv_heads * first_record(params, params.tokens) * record;
}

// The records of a long document, to be indexed by row fragment.
template <int kHeadDim>
PACKATTN_DEVICE DqAccumRecord<kHeadDim>* records_of(const BackwardParams& params,
                                                    const SegmentRows<kHeadDim>& rows) {
  return reinterpret_cast<DqAccumRecord<kHeadDim>*>(params.workspace) +
         rows.kv_head * first_record(params, params.tokens) +
         first_record(params, rows.segment.offset);
}

// The three functions below are called by one warp.
template <int kHeadDim>
PACKATTN_DEVICE void init_record(DqAccumRecord<kHeadDim>& record, const RowStats& stats) {
  const int quad_lane = ptx::lane() % 4;
  const PerRow pair = quad_lane < 2 ? stats.lse_log2 : stats.delta;
  reinterpret_cast<float*>(record.stats)[ptx::lane()] = quad_lane % 2 ? pair.half[1] : pair.half[0];
  uint4* const accum = reinterpret_cast<uint4*>(record.d_q) + ptx::lane();
#pragma unroll
  for (int i = 0; i < kHeadDim / 8; ++i) ptx::store_global_16(accum + 32 * i, uint4{});
}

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
