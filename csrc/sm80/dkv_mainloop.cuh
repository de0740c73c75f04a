// The mainloop of both backward kernels: dK and dV of one KV tile. K and V stay in shared memory
// while the loop walks a range of Q tiles, from the last to the first.
//
// Thread roles. A block has one or two warpgroups, each of four warps and 64 keys. A step has two
// phases, and a warpgroup divides them differently:
//   scores   Warp w takes row fragment w against the warpgroup's keys. It computes S and dP, and
//            writes P and dS to shared memory.
//   dK, dV   Warps 0 and 1 each take alternate columns of dV += P^T dO, and warps 2 and 3 of
//            dK += dS^T Q. All four do the same work whatever the mask and the document's length,
//            and at head dim 128 every operand fragment feeds eight mma.
//
// Shared memory, in KB at head dim 128 (or 96) and 64:
//              rows                 1 warpgroup   2 warpgroups
//   k, v       64 per warpgroup       32   16       64   32     the epilogue stages dK, dV here
//   q, d_out   64                     32   16       32   16
//   scores     64 per warpgroup       16   16       32   32     P in columns 0 to 63, then dS
//   total                             80   48      128   80
//
// Barriers, two a step. Q and dO have a single stage. After the scores phase the registers of S and
// dP are free, so each warp moves its columns of dO or Q there. The next step's Q and dO can then
// load during the dK and dV GEMMs.
//   1. Q and dO have arrived, and nobody reads P or dS any more.   Scores. Q, dO to registers.
//   2. P and dS are written, and nobody reads Q or dO any more.    Load next Q, dO. dK and dV.
#pragma once

#include "sm80/backward_step.cuh"
#include "sm80/persistent.cuh"

namespace packattn::sm80 {

// P and dS side by side. The constants are the column fragments at which each starts.
using ScoreTile = SwizzledTile<2 * kBlockN>;
constexpr int kPColumn = 0, kDsColumn = kFragsN;

template <int kHeadDim, int kWarpgroups>
constexpr int kMainloopBytes =
    2 * (kWarpgroups * kBlockN + kBlockM) * SwizzledTile<kHeadDim>::kRowBytes +
    kWarpgroups * kBlockN * ScoreTile::kRowBytes;
static_assert(kMainloopBytes<128, 1> == 80 * 1024 && kMainloopBytes<128, 2> == 128 * 1024);
static_assert(kMainloopBytes<64, 1> == 48 * 1024 && kMainloopBytes<64, 2> == 80 * 1024);

template <Element kElement, int kHeadDim, int kWarpgroups>
class DkvMainloop {
 public:
  static constexpr int kWarps = kFragsM * kWarpgroups, kKeys = kBlockN * kWarpgroups;
  using Block = PersistentBlock<kMainloopBytes<kHeadDim, kWarpgroups>>;
  using Map = FragmentMap<kKeys / kFragSize>;

 protected:
  PACKATTN_DEVICE DkvMainloop(const BackwardParams& params, const BackwardWorkspace& workspace,
                              const SegmentRows<kHeadDim>& rows, int first_key)
      : params_(params),
        workspace_(workspace),
        rows_(rows),
        mask_(params, rows.segment.length),
        first_key_(first_key) {}

  // Starts the loads of K, V and the first Q and dO. Returns the row at which that step starts.
  PACKATTN_DEVICE int prologue(Range q_tiles) const {
    const int first = first_key_ + warp_ * kFragSize, end = rows_.segment.length;
    load_frag_rows<kHeadDim>(k_.from_row_frag(warp_), rows_.keys(params_.k), first, end);
    load_frag_rows<kHeadDim>(v_.from_row_frag(warp_), rows_.keys(params_.v), first, end);
    const int row = (q_tiles.end - 1) * kBlockM;
    load_q_and_d_out(row, true);
    return row;
  }

  // Starts the loads for the step at `row`, if it `exists`.
  PACKATTN_DEVICE void load_q_and_d_out(int row, bool exists) const {
    const int first = own_row(row), end = rows_.document().end;
    if (exists && first < end) {
      const SegmentRows<kHeadDim> rows = fresh_rows();
      if (warpgroup() == 0) {
        load_rows<kFragSize, kHeadDim>(own(q_), rows.queries(params_.q), first, end);
      }
      if (warpgroup() == kWarpgroups - 1) {
        load_rows<kFragSize, kHeadDim>(own(d_out_), rows.queries(params_.d_out), first, end);
      }
    }
    ptx::cp_async_commit();
  }

  PACKATTN_DEVICE bool is_last(int row) const { return row == Block::first_q_tile() * kBlockM; }

  // For addresses. The compiler computes them again, where with `rows_` it would keep them.
  PACKATTN_DEVICE SegmentRows<kHeadDim> fresh_rows() const {
    return Block::template rows<kHeadDim>(params_, rows_.segment.length);
  }

  PACKATTN_DEVICE Map map_of(int first_row) const {
    return Map::of(mask_, rows_, first_row, first_key_);
  }

  // S = Q K^T, for the `kCount` key fragments that this warp's rows see.
  template <int kCount>
  PACKATTN_DEVICE void compute_scores(AccFragment (&scores)[kCount], VisibleFrags visible) const {
    gemm_row<kElement, kHeadDimFrags>(
        scores, operand_a(own(q_)),
        operand_b_transposed(of_warpgroup(k_).from_row_frag(visible.first)));
  }

  template <int kCount>
  PACKATTN_DEVICE void apply_mask(AccFragment (&scores)[kCount], VisibleFrags visible,
                                  int row) const {
    if (!visible.masked) return;
    const RowMask row_mask(mask_, params_.group, own_row(row));
    const int first_key = first_key_ + warpgroup() * kBlockN + visible.first * kFragSize;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (visible.masked >> n & 1) {
        row_mask.apply(scores[n], first_key + n * kFragSize, masked_score(params_));
      }
    }
  }

  // dP += dO V^T.
  template <int kCount>
  PACKATTN_DEVICE void accumulate_dp(AccFragment (&dp)[kCount], VisibleFrags visible) const {
    gemm_row<kElement, kHeadDimFrags>(
        dp, operand_a(own(d_out_)),
        operand_b_transposed(of_warpgroup(v_).from_row_frag(visible.first)));
  }

  // Turns S into P and writes it to shared memory. It overlaps an `accumulate_dp` just before it.
  template <int kCount>
  PACKATTN_DEVICE void compute_p(AccFragment (&p)[kCount], VisibleFrags visible,
                                 PerRow lse_log2) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) exponentiate(p[n], params_.scale_log2, lse_log2);
    write_scores(kPColumn, visible, p);
  }

  // Where this warp's rows of P or dS start. `column` is `kPColumn` or `kDsColumn`.
  PACKATTN_DEVICE auto own_scores(int column) const {
    return own(of_warpgroup(scores_)).from_column_frag(column).accumulator();
  }

  // Rounds this warp's visible fragments of P or dS, and writes them there.
  template <int kCount>
  PACKATTN_DEVICE void write_scores(int column, VisibleFrags visible,
                                    const AccFragment (&frags)[kCount]) const {
    const auto cursor = own_scores(column);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      write_fragment(cursor.moved(visible.first + n), Index<0>{},
                     round_fragment<kElement>(frags[n]));
    }
  }

  static constexpr uint32_t kWarpgroupFrags = FragmentMap<kFragsN>::kAll;

  PACKATTN_DEVICE uint32_t visible_to_warpgroup(Map map) const {
    return map.visible >> (warpgroup() * kFragsN) & kWarpgroupFrags;
  }

  // The dK, dV phase, barrier 2 included. `visible` is the warpgroup's part of the FragmentMap.
  PACKATTN_DEVICE void accumulate_dkv(uint32_t visible, int row) {
    const auto source = operand_b(own_columns(is_d_k() ? q_ : d_out_));
    ptx::Fragment columns[kFragsM][kColumns];  // unused for rows that see no key
    unroll<kFragsM>([&](auto m) {
      unroll<kColumns>([&](auto c) { columns[m][c] = source(m, Index<2 * c>{}); });
    });
    ptx::barrier(warp_);
    load_q_and_d_out(row - kBlockM, !is_last(row));
    if (visible == kWarpgroupFrags) return gemm_dkv(kWarpgroupFrags, columns);
    gemm_dkv(visible, columns);
  }

  // Stores dK and dV through the shared memory of K and V, which nobody may read any more.
  PACKATTN_DEVICE void epilogue() {
    const SwizzledTile<kHeadDim> target = own_columns(of_warpgroup(is_d_k() ? k_ : v_));
    const int end = rows_.segment.length;
#pragma unroll
    for (int n = 0; n < kFragsN; ++n) {
      if (first_key_ + warpgroup() * kBlockN + n * kFragSize >= end) break;
      if (is_d_k()) scale_rows(acc_[n], {params_.scale, params_.scale});
      write_fragments<kElement, 2>(target.from_row_frag(n), acc_[n]);
    }
    ptx::barrier(warp_);
    const int first = first_key_ + warp_ * kFragSize;
    const auto [d_k, d_v] = workspace_.target(params_, Block::work_tile(), first);
    if (!d_k) return;
    store_rows<kFragSize, kHeadDim>(fresh_rows().keys(d_k), k_.from_row_frag(warp_), first, end);
    store_rows<kFragSize, kHeadDim>(fresh_rows().keys(d_v), v_.from_row_frag(warp_), first, end);
  }

  // The first of this warp's rows, in the step that starts at `row`.
  PACKATTN_DEVICE int own_row(int row) const { return row + warp_in_group() * kFragSize; }

  PACKATTN_DEVICE int warpgroup() const { return kWarpgroups == 1 ? 0 : warp_ / kFragsM; }
  PACKATTN_DEVICE int warp_in_group() const { return kWarpgroups == 1 ? warp_ : warp_ % kFragsM; }

  // This warp's 16 rows of a tile.
  template <int kWidth>
  PACKATTN_DEVICE SwizzledTile<kWidth> own(SwizzledTile<kWidth> tile) const {
    return tile.from_row_frag(warp_in_group());
  }

  const BackwardParams& params_;
  const BackwardWorkspace& workspace_;
  const SegmentRows<kHeadDim> rows_;
  const Mask mask_;
  const int first_key_;
  int warp_ = ptx::warp();

  const SwizzledTile<kHeadDim> k_{ptx::dynamic_shared_memory()};
  const SwizzledTile<kHeadDim> v_ = k_.from_row(kKeys);
  const SwizzledTile<kHeadDim> q_ = v_.from_row(kKeys);
  const SwizzledTile<kHeadDim> d_out_ = q_.from_row(kBlockM);
  const ScoreTile scores_{d_out_.from_row(kBlockM).base};

 private:
  static constexpr int kHeadDimFrags = kHeadDim / kFragSize, kColumns = kHeadDimFrags / 2;

  PACKATTN_DEVICE bool is_d_k() const { return warp_ & 2; }

  template <int kWidth>
  PACKATTN_DEVICE SwizzledTile<kWidth> of_warpgroup(SwizzledTile<kWidth> tile) const {
    return tile.from_row(warpgroup() * kBlockN);
  }

  PACKATTN_DEVICE SwizzledTile<kHeadDim> own_columns(SwizzledTile<kHeadDim> tile) const {
    return tile.from_column_frag(warp_ & 1);
  }

  PACKATTN_DEVICE void gemm_dkv(uint32_t visible,
                                const ptx::Fragment (&columns)[kFragsM][kColumns]) {
    const auto scores = operand_a_transposed(
        of_warpgroup(scores_).from_column_frag(is_d_k() ? kDsColumn : kPColumn));
    unroll<kFragsM>([&](auto m) {
      unroll<kFragsN>([&](auto n) {
        if (!(visible & 1u << (8 * m + n))) return;
        const ptx::Fragment frag = scores(n, m);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) mma_fragment<kElement>(acc_[n][c], frag, columns[m][c]);
      });
    });
  }

  AccFragment acc_[kFragsN][kColumns] = {};
};

}  // namespace packattn::sm80
