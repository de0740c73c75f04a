// One worker's seat in a job on keys. It holds dK and dV of 64 keys in registers.
//
// A step works on transposed scores, with a key in each row, so that P and dS are left operands
// where they lie:
//
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q
//
// If the step also makes dQ, each seat stores its dS^T, and one of them multiplies all of it by K.
// The seats take turns at that, and the other goes on to its next step without waiting.
#pragma once

#include "sm90/buffers.cuh"
#include "sm90/matmul.cuh"
#include "sm90/plan.cuh"
#include "sm90/results.cuh"

namespace packattn::sm90 {

template <Element kElement, int kDim>
class KeySeat {
  using KeyBuffer = typename Buffers<kDim>::KeyBuffer;
  using QueryBuffer = typename Buffers<kDim>::QueryBuffer;

 public:
  PACKATTN_DEVICE KeySeat(const Backward& problem, const CUtensorMap& sums, const Plan& plan,
                          int seat, Buffers<kDim>& buffers)
      : problem_(problem),
        sums_(sums),
        plan_(plan),
        seat_(seat),
        buffers_(buffers),
        held_(buffers.keys) {}

  PACKATTN_DEVICE void run() {
    const int count = plan_.seats() << plan_.is_summed;
#pragma unroll 1
    for (int i = 0; i < count; ++i) buffers_.keys.take();

    plan_.for_each_step([&](const Box& queries) { step(queries, {buffers_.queries.take()}); });

    if (plan_.is_summed && ptx::elect_one()) ptx::wait_for_box_reads();
#pragma unroll 1
    for (int i = 0; i < count; ++i) held_.advance().release();

    const Box keys{plan_.keys(seat_), plan_.kv_head};
    if (keys.tokens.empty()) return;
    store_rows<kElement>({problem_.d_k, problem_.kv_heads, plan_.offset}, keys, d_k_, scale());
    store_rows<kElement>({problem_.d_v, problem_.kv_heads, plan_.offset}, keys, d_v_, {1, 1});
  }

 private:
  static constexpr int kDimPieces = kDim / kPiece;

  // What a seat does with its dS.
  enum class Duty { kNothing, kHandOver, kMakeDq };

  PACKATTN_DEVICE PerRow scale() const { return {problem_.scale, problem_.scale}; }

  // The job's buffers: K and V of each seat, then a blank one for each seat.
  PACKATTN_DEVICE KeyBuffer held(int index) const { return {held_.ahead(index)}; }

  PACKATTN_DEVICE void step(const Box& queries, QueryBuffer buffer) {
    if (!plan_.sees(queries.tokens, seat_)) return buffer.release();
    const bool both = plan_.sees(queries.tokens, seat_ ^ 1);
    Duty duty = Duty::kNothing;
    if (plan_.is_summed || plan_.is_local(queries.tokens)) {
      duty = both && buffer.index % 2 != seat_ ? Duty::kHandOver : Duty::kMakeDq;
    }
    if (queries.is_narrow()) {
      add_box<kNarrowPieces>(queries, buffer, duty);
    } else {
      add_box<kTilePieces>(queries, buffer, duty);
    }
    if (duty != Duty::kMakeDq) return buffer.release();

    Piece d_q[kDimPieces] = {};
    make_d_q(d_q, buffer, both);
    buffer.release();
    if (plan_.is_summed) return add_to_sums(d_q, queries);
    store_rows<kElement>({problem_.d_q, problem_.heads, plan_.offset}, queries, d_q, scale());
  }

  template <int kPieces>
  PACKATTN_DEVICE void add_box(const Box& queries, QueryBuffer buffer, Duty duty) {
    constexpr int kFirstPiece = kTilePieces - kPieces;
    Piece weights[kPieces] = {}, d_weights[kPieces] = {};
    begin_products();
    start_dots<kElement>(weights, held(seat_).k(), buffer.q());
    ptx::wgmma_commit();
    start_dots<kElement>(d_weights, held(seat_).v(), buffer.d_out());
    ptx::wgmma_commit();

    buffer.wait_until_ready();
    await_products<1>(weights);
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      const Piece lse = buffer.statistics().of_columns(BoxStatistics::kLse, kFirstPiece + n);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        weights[n].x[e] = ptx::exp2(fmaf(weights[n].x[e], problem_.scale_log2, -lse.x[e]));
      }
    }
    pin(weights);
    hide_queries(weights, plan_.mask, queries, plan_.keys(seat_), 0);

    await_products<0>(d_weights);
    ptx::Fragment rounded[kPieces], d_scores[kPieces];
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      const Piece delta = buffer.statistics().of_columns(BoxStatistics::kDelta, kFirstPiece + n);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        d_weights[n].x[e] = weights[n].x[e] * (d_weights[n].x[e] - delta.x[e]);
      }
      rounded[n] = round_piece<kElement>(weights[n]);
      d_scores[n] = round_piece<kElement>(d_weights[n]);
    }

    begin_products(d_v_, rounded);
    start_weighted_sum<kElement>(d_v_, rounded, buffer.d_out());
    ptx::wgmma_commit();
    if (duty != Duty::kNothing) publish(d_scores, buffer, duty);
    begin_products(d_k_, d_scores);
    start_weighted_sum<kElement>(d_k_, d_scores, buffer.q());
    ptx::wgmma_commit();
    await_products<0>(d_v_, d_k_, rounded, d_scores);
  }

  // A narrow step leaves the first columns as they were. They reach only unused rows of dQ.
  template <int kPieces>
  PACKATTN_DEVICE void publish(const ptx::Fragment (&d_scores)[kPieces], QueryBuffer buffer,
                               Duty duty) const {
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      ptx::store_matrices(buffer.d_scores(seat_).own_piece(kTilePieces - kPieces + n), d_scores[n]);
    }
    ptx::fence_async_proxy();
    if (duty == Duty::kHandOver) ptx::arrive_named(buffer.d_scores_barrier(), kWorkerThreads);
  }

  // Seat 0 comes first in the sum, whoever makes it.
  PACKATTN_DEVICE void make_d_q(Piece (&d_q)[kDimPieces], QueryBuffer buffer, bool both) const {
    ptx::sync_named(buffer.d_scores_barrier(), both ? kWorkerThreads : kGroupThreads);
    if (both) {
      begin_products();
      start_transposed_sum<kElement>(d_q, buffer.d_scores(0), held(0).k(), false);
      start_transposed_sum<kElement>(d_q, buffer.d_scores(1), held(1).k(), true);
      ptx::wgmma_commit();
      await_products<0>(d_q);
    } else {
      begin_products();
      start_transposed_sum<kElement>(d_q, buffer.d_scores(seat_), held(seat_).k(), false);
      ptx::wgmma_commit();
      await_products<0>(d_q);
    }
  }

  // Each warp has a quarter of the seat's blank buffer, and sends it off by itself.
  PACKATTN_DEVICE void add_to_sums(const Piece (&d_q)[kDimPieces], const Box& queries) const {
    const uint32_t staging = held(plan_.seats() + seat_).data() + warp_row() * kDim * sizeof(float);
    if (ptx::elect_one()) ptx::wait_for_box_reads();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kDimPieces; ++i) {
      const float* x = d_q[i / 2].x + i % 2 * 4;
      ptx::store_shared_16(staging + vector_index(i / 2, i % 2) * 16,
                           {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]),
                            __float_as_uint(x[3])});
    }
    ptx::fence_async_proxy();
    __syncwarp();
    const int piece = Workspace::first_piece<kDim>(problem_, plan_.offset, queries);
    if (ptx::elect_one()) ptx::add_box(sums_, 0, piece, staging);
    __syncwarp();
  }

  const Backward& problem_;
  const CUtensorMap& sums_;
  const Plan& plan_;
  const int seat_;
  Buffers<kDim>& buffers_;
  typename Buffers<kDim>::Keys held_;  // the ring, as it stood before the job

  Piece d_k_[kDimPieces] = {}, d_v_[kDimPieces] = {};
};

}  // namespace packattn::sm90
