// One worker's seat in one sweep of a job on queries. It holds Q, dO and dQ of a box in registers:
//
//   S = Q K^T    dP = dO V^T    dQ += dS K
//
// The job on keys has computed S and dP too. Doing it again is the price of a fixed order of sums
// with no float32 copy of dQ.
#pragma once

#include "sm90/buffers.cuh"
#include "sm90/matmul.cuh"
#include "sm90/plan.cuh"
#include "sm90/results.cuh"

namespace packattn::sm90 {

template <Element kElement, int kDim>
class QuerySeat {
  using KeyBuffer = typename Buffers<kDim>::KeyBuffer;
  using QueryBuffer = typename Buffers<kDim>::QueryBuffer;

 public:
  PACKATTN_DEVICE QuerySeat(const Backward& problem, const Plan& plan, const Sweep& sweep,
                            int bundle, int seat, Buffers<kDim>& buffers)
      : problem_(problem),
        plan_(plan),
        sweep_(sweep),
        seat_(seat),
        buffers_(buffers),
        queries_(plan.box(sweep.tokens(seat), bundle)) {}

  PACKATTN_DEVICE void run() {
    if (queries_.tokens.empty()) {
      buffers_.queries.skip(1);
      return buffers_.keys.skip(sweep_.key_tiles());
    }
    buffers_.queries.skip(seat_ == 1 && !sweep_.first.empty());
    take_queries({buffers_.queries.take()});
    buffers_.queries.skip(seat_ == 0 && !sweep_.second.empty());

    const Range tiles = sweep_.key_tiles_of(plan_.mask, seat_);
    buffers_.keys.skip(tiles.begin);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range keys = sweep_.key_tile(tile);
      const KeyBuffer buffer{buffers_.keys.take()};
      if (Box{keys}.is_narrow()) {
        add_keys<kNarrowPieces>(keys, buffer);
      } else {
        add_keys<kTilePieces>(keys, buffer);
      }
      buffer.release();
    }
    buffers_.keys.skip(sweep_.key_tiles() - tiles.end);
    store_rows<kElement>({problem_.d_q, problem_.heads, plan_.offset}, queries_, d_q_,
                         {problem_.scale, problem_.scale});
  }

 private:
  static constexpr int kDimPieces = kDim / kPiece;

  PACKATTN_DEVICE void take_queries(QueryBuffer buffer) {
    load_own_rows(q_, buffer.q());
    load_own_rows(d_out_, buffer.d_out());
    buffer.wait_until_ready();
    lse_log2_ = buffer.statistics().of_rows(BoxStatistics::kLse);
    delta_ = buffer.statistics().of_rows(BoxStatistics::kDelta);
    ptx::fence_async_proxy();
    buffer.release();
  }

  template <int kPieces>
  PACKATTN_DEVICE void add_keys(Range keys, KeyBuffer buffer) {
    Piece weights[kPieces] = {}, d_weights[kPieces] = {};
    begin_products(q_, d_out_);
    start_dots<kElement>(weights, q_, buffer.k());
    ptx::wgmma_commit();
    start_dots<kElement>(d_weights, d_out_, buffer.v());
    ptx::wgmma_commit();

    await_products<1>(weights);
#pragma unroll
    for (Piece& piece : weights) exponentiate(piece, problem_.scale_log2, lse_log2_);
    pin(weights);
    hide_keys(weights, plan_.mask, queries_, keys, 0);

    await_products<0>(d_weights);
    ptx::Fragment d_scores[kPieces];
#pragma unroll
    for (int n = 0; n < kPieces; ++n) differentiate(d_weights[n], weights[n], delta_);
    round_pieces<kElement>(d_scores, d_weights);

    begin_products(d_q_, d_scores);
    start_weighted_sum<kElement>(d_q_, d_scores, buffer.k());
    ptx::wgmma_commit();
    await_products<0>(d_q_, d_scores);
  }

  const Backward& problem_;
  const Plan& plan_;
  const Sweep& sweep_;
  const int seat_;
  Buffers<kDim>& buffers_;
  const Box queries_;

  ptx::Fragment q_[kDimPieces], d_out_[kDimPieces];
  PerRow lse_log2_, delta_;
  Piece d_q_[kDimPieces] = {};
};

}  // namespace packattn::sm90
