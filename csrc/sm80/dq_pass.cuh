// A query work tile of the deterministic backward: dQ of those of its 128 rows that are not local.
// It recomputes S and dP, which is the price of a deterministic dQ with no float32 accumulator.
//
// Thread roles. Four warps, and 64 query rows a step. Warp w holds row fragment w of Q, dO and dQ
// in registers, and copies row fragment w of every tile.
//
// Shared memory is that of dkv_mainloop.cuh, reused:
//   two stages of 2 x 64 rows   in turn, Q and dO of a step, then K and V of each of its KV tiles
//   scores                      the epilogue stages dQ here
//
// Barriers, one for each KV tile and one more a step. Q and dO need none, since only the warp that
// copied a row reads it.
//   1. K and V have arrived, and the other stage is free.   Load the next stage. dQ += dS K.
//   2. Nobody reads the step's last K and V any more.       Load the next step's first. Store dQ.
#pragma once

#include "common/score_mod.cuh"
#include "sm80/delta.cuh"
#include "sm80/dkv_mainloop.cuh"

namespace packattn::sm80 {

template <Element kElement, int kHeadDim, typename ScoreMod>
class DqPass {
 public:
  PACKATTN_DEVICE DqPass(const BackwardParams& params, const BackwardWorkspace& workspace,
                         const SegmentRows<kHeadDim>& rows)
      : params_(params), workspace_(workspace), rows_(rows), mask_(params, rows.segment.length) {}

  PACKATTN_DEVICE void run(Range q_tiles) {
    const Range query_rows =
        Range{q_tiles.begin * kBlockM, q_tiles.end * kBlockM} & rows_.document();
    load_q_and_d_out(query_rows);
    Range keys = load_first_kv(query_rows);

    for (int row = query_rows.begin; row < query_rows.end; row += kBlockM) {
      const Range next_rows{row + kBlockM, query_rows.end};
      const int own_row = row + warp_ * kFragSize;
      const bool active = own_row < query_rows.end && !is_local(mask_, rows_, own_row);
      HeldRows held{};
      if (active) read_rows(held, own_row);

      const Range unmasked_keys =
          mask_.unmasked_kv_range(rows_.tokens(range_from(own_row, kFragSize)));
      AccFragment d_q[kHeadDimFrags] = {};
      for (int key = keys.begin; key < keys.end; key += kBlockN) {
        ptx::cp_async_wait<0>();
        __syncthreads();
        if (key + kBlockN < keys.end) {
          load_kv({key + kBlockN, keys.end});
        } else {
          load_q_and_d_out(next_rows);
        }
        if (!active) continue;
        if (unmasked_keys.contains(range_from(key, kBlockN))) {
          accumulate_d_q<2>(d_q, held, 0, [](AccFragment&) {});
          accumulate_d_q<2>(d_q, held, 2, [](AccFragment&) {});
        } else {
          const VisibleFrags visible = FragmentMap<kFragsN>::of(mask_, rows_, row, key).row(warp_);
          accumulate_masked(d_q, held, visible, own_row, key);
        }
      }
      if (!next_rows.empty()) {
        __syncthreads();
        keys = load_first_kv(next_rows);
      }
      if (active) epilogue(d_q, own_row);
    }
  }

 private:
  static constexpr int kHeadDimFrags = kHeadDim / kFragSize;
  static constexpr uint32_t kStageBytes = 2 * kBlockN * SwizzledTile<kHeadDim>::kRowBytes;
  static_assert(2 * kStageBytes + kBlockM * ScoreTile::kRowBytes == kMainloopBytes<kHeadDim, 1>);

  // What a warp keeps in registers for its 16 query rows.
  struct HeldRows {
    ptx::Fragment q[kHeadDimFrags], d_out[kHeadDimFrags];
    PerRow lse_log2, delta;
  };

  PACKATTN_DEVICE SegmentRows<kHeadDim> fresh_rows() const {
    using Block = PersistentBlock<kMainloopBytes<kHeadDim, 1>>;
    return Block::template rows<kHeadDim>(params_, rows_.segment.length);
  }

  // Loads alternate between the two stages, so the one to read is the one before the latest.
  PACKATTN_DEVICE SwizzledTile<kHeadDim> next_stage() {
    latest_ ^= kStageBytes;
    return SwizzledTile<kHeadDim>{shared_ + latest_}.from_row_frag(warp_);
  }

  PACKATTN_DEVICE SwizzledTile<kHeadDim> ready_stage() const {
    return {shared_ + (latest_ ^ kStageBytes)};
  }

  PACKATTN_DEVICE void load_q_and_d_out(Range query_rows) {
    const SwizzledTile<kHeadDim> stage = next_stage();
    const int first = query_rows.begin + warp_ * kFragSize;
    load_frag_rows<kHeadDim>(stage, rows_.queries(params_.q), first, query_rows.end);
    load_frag_rows<kHeadDim>(stage.from_row(kBlockM), rows_.queries(params_.d_out), first,
                             query_rows.end);
    ptx::cp_async_commit();
  }

  PACKATTN_DEVICE void load_kv(Range keys) {
    const SwizzledTile<kHeadDim> stage = next_stage();
    const int first = keys.begin + warp_ * kFragSize;
    load_frag_rows<kHeadDim>(stage, rows_.keys(params_.k), first, keys.end);
    load_frag_rows<kHeadDim>(stage.from_row(kBlockN), rows_.keys(params_.v), first, keys.end);
    ptx::cp_async_commit();
  }

  // Loads the first KV tile of the first step of `query_rows`, and returns that step's KV range.
  PACKATTN_DEVICE Range load_first_kv(Range query_rows) {
    Range keys = mask_.kv_range(rows_.tokens(range_from(query_rows.begin, kBlockM)));
    keys.begin &= -kFragSize;
    load_kv(keys);
    return keys;
  }

  PACKATTN_DEVICE void read_rows(HeldRows& held, int own_row) const {
    const bool has_stats = !ScoreMod::kIsIdentity || workspace_.has_stats(rows_.segment.length);
    RegisterRows<kHeadDim> out;
    if (has_stats) {
      held.delta = load_delta(workspace_, fresh_rows(), own_row);
    } else {
      out.load(fresh_rows().queries(params_.out), own_row, rows_.document().end);
    }
    const PerRow lse = load_lse(params_, rows_, own_row);
    ptx::cp_async_wait<1>();
    __syncwarp();
    const SwizzledTile<kHeadDim> q = ready_stage().from_row_frag(warp_);
    const SwizzledTile<kHeadDim> d_out = q.from_row(kBlockM);
    if (!has_stats)
      held.delta = subtract_d_lse(out.template dot<kElement>(d_out), params_, rows_, own_row);
    held.lse_log2 = to_base_2(lse);
    const auto q_row = operand_a(q), d_out_row = operand_a(d_out);
    unroll<kHeadDimFrags>([&](auto k) {
      held.q[k] = q_row(Index<0>{}, k);
      held.d_out[k] = d_out_row(Index<0>{}, k);
    });
  }

  // dQ += dS K for `kCount` key fragments, from fragment `first` of the ready stage on.
  template <int kCount, typename ApplyMask>
  PACKATTN_DEVICE void accumulate_d_q(AccFragment (&d_q)[kHeadDimFrags], const HeldRows& held,
                                      int first, ApplyMask apply_mask) const {
    const SwizzledTile<kHeadDim> k = ready_stage().from_row_frag(first), v = k.from_row(kBlockN);
    AccFragment p[kCount] = {}, dp[kCount];
    fill_rows(dp, held.delta * -1.0f);
    gemm_row<kElement, kHeadDimFrags>(p, operand_a(held.q), operand_b_transposed(k));
    gemm_row<kElement, kHeadDimFrags>(dp, operand_a(held.d_out), operand_b_transposed(v));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      dp[n] *= ScoreMod::apply(params_, p[n]);
      apply_mask(p[n]);
      exponentiate(p[n], params_.scale_log2, held.lse_log2);
      dp[n] *= p[n];
      gemm_k16<kElement>(d_q, round_fragment<kElement>(dp[n]), k.from_row_frag(n));
    }
  }

  PACKATTN_DEVICE void accumulate_masked(AccFragment (&d_q)[kHeadDimFrags], const HeldRows& held,
                                         VisibleFrags visible, int own_row, int first_key) const {
    if (!visible.count) return;
    const RowMask row_mask(mask_, params_.group, own_row);
#pragma unroll 1
    for (int n = visible.first; n < visible.first + visible.count; ++n) {
      accumulate_d_q<1>(d_q, held, n, [&](AccFragment& p) {
        if (!(visible.masked >> (n - visible.first) & 1)) return;
        row_mask.apply(p, first_key + n * kFragSize, masked_score(params_));
      });
    }
  }

  PACKATTN_DEVICE void epilogue(AccFragment (&d_q)[kHeadDimFrags], int own_row) const {
    const ScoreTile staging = ScoreTile{shared_ + 2 * kStageBytes}.from_row_frag(warp_);
    write_scaled_fragments<kElement>(staging, d_q, {params_.scale, params_.scale});
    __syncwarp();
    store_rows<kFragSize, kHeadDim>(fresh_rows().queries(params_.d_q), staging, own_row,
                                    rows_.document().end);
  }

  const BackwardParams& params_;
  const BackwardWorkspace& workspace_;
  const SegmentRows<kHeadDim> rows_;
  const Mask mask_;
  const int warp_ = ptx::warp();
  const uint32_t shared_ = ptx::dynamic_shared_memory();
  uint32_t latest_ = 0;
};

}  // namespace packattn::sm80
