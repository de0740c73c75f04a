// The float32 dQ in global memory that long documents add to when the order of sums is free.
#pragma once

#include "common/rows.cuh"
#include "common/softmax.cuh"
#include "common/unroll.cuh"

namespace packattn {

// From this length on, the two matmuls saved outweigh the bytes that the workspace moves.
constexpr int kLongDocument = 768;

// Under a narrow window, the tiles of a long document have as little work as those of a short one.
inline bool uses_workspace(const Problem& problem) {
  return !problem.deterministic && problem.tokens >= kLongDocument &&
         problem.window_left + problem.window_right >= kLongDocument;
}

PACKATTN_DEVICE bool is_long(const Backward& problem, const Slot& slot) {
  return problem.workspace && slot.length >= kLongDocument;
}

// What the derivative of the softmax needs to know about a row.
struct alignas(16) Statistics {
  PerRow lse_log2, delta;
};

// The record of 16 query rows. Sums lie as a warp holds them, so each addition covers one line.
template <int kDim>
struct RowPieceRecord {
  float d_q[kDim / kPiece][8][32];  // [piece][element][lane], without the scale
  Statistics statistics[8];         // [quad]
};

// Records are numbered as tiles are: each long document gets one to spare, for its ragged end.
__host__ PACKATTN_DEVICE int64_t first_record(const Problem& problem, uint32_t offset) {
  return offset * problem.group.value / kPiece + offset / kLongDocument;
}

inline int64_t workspace_size(const Problem& problem) {
  const int64_t record =
      problem.dim == 64 ? sizeof(RowPieceRecord<64>) : sizeof(RowPieceRecord<128>);
  return problem.kv_heads * first_record(problem, problem.tokens) * record;
}

// The records of a long document, to be indexed by row piece.
template <int kDim>
PACKATTN_DEVICE RowPieceRecord<kDim>* records_of(const Backward& problem,
                                                 const SlotRows<kDim>& rows) {
  return reinterpret_cast<RowPieceRecord<kDim>*>(problem.workspace) +
         rows.kv_head * first_record(problem, problem.tokens) +
         first_record(problem, rows.slot.offset);
}

// The three functions below are called by one warp.
template <int kDim>
PACKATTN_DEVICE void start_record(RowPieceRecord<kDim>& record, const Statistics& statistics) {
  const int member = ptx::lane() % 4;
  const PerRow pair = member < 2 ? statistics.lse_log2 : statistics.delta;
  reinterpret_cast<float*>(record.statistics)[ptx::lane()] =
      member % 2 ? pair.half[1] : pair.half[0];
  uint4* const sums = reinterpret_cast<uint4*>(record.d_q) + ptx::lane();
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) ptx::store_global_16(sums + 32 * i, uint4{});
}

template <int kDim>
PACKATTN_DEVICE void add_to_record(RowPieceRecord<kDim>& record, int column, const Piece& piece) {
  float* const sums = record.d_q[column][0] + ptx::lane();
  unroll<8>([&](auto e) { ptx::add_global<e * sizeof(record.d_q[0][0])>(sums, piece.x[e]); });
}

// Scales and rounds the sums into dQ. Elements e and e + 1 of a quad are eight adjacent columns, so
// two loads of 16 bytes make one store of 16.
template <Element kElement, int kDim>
PACKATTN_DEVICE void finish_record(const Backward& problem, const SlotRows<kDim>& rows,
                                   const RowPieceRecord<kDim>& record, int first_row) {
  const int quad = ptx::lane() / 4, member = ptx::lane() % 4;
  const auto pack = [&](float low, float high) {
    return ptx::pack<kElement>(low * problem.scale, high * problem.scale);
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + Piece::row(half);
    if (row >= rows.document().end) return;
    uint4 chunks[kDim / 32];
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const auto* sums = &record.d_q[2 * i + member / 2][member % 2 * 4 + 2 * half];
      const float4 even = __ldg(reinterpret_cast<const float4*>(sums[0]) + quad);
      const float4 odd = __ldg(reinterpret_cast<const float4*>(sums[1]) + quad);
      chunks[i] = {pack(even.x, odd.x), pack(even.y, odd.y), pack(even.z, odd.z),
                   pack(even.w, odd.w)};
    }
    char* const target = rows.queries(problem.d_q)[row] + member * 16;
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) ptx::store_global_16(target + i * 64, chunks[i]);
  }
}

}  // namespace packattn
