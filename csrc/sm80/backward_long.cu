// The non-deterministic backward of long documents, in five GEMMs. Persistent blocks take dK/dV
// work tiles, and add their parts of dQ to dq_accum with atomics. The postprocess kernel then
// rounds dq_accum into dQ.
//
// Thread roles, shared memory and barriers are those of dkv_mainloop.cuh, with two warpgroups where
// shared memory allows. After a step's dK and dV, each warp multiplies 32 rows of dS by its share
// of the columns of K. One more barrier after the last step frees K's shared memory for dK. Masked
// and unmasked steps have separate code, barriers included; all warps of a block take the same one.

#include "common/launch.cuh"
#include "sm80/backward_long.cuh"
#include "sm80/dkv_mainloop.cuh"
#include "sm80/dq_accum.cuh"

namespace packattn::sm80 {
namespace {

constexpr int kLeastSharedMemory = 99 * 1024;  // sm_86, sm_89 and sm_120
constexpr int kPostprocessThreads = 256, kPostprocessTokens = 128;

struct LseAndDelta {
  PerRow lse, delta;
};

template <Element kElement, int kHeadDim, int kWarpgroups>
class LongBackwardBlock : DkvMainloop<kElement, kHeadDim, kWarpgroups> {
  using Base = DkvMainloop<kElement, kHeadDim, kWarpgroups>;
  using Map = typename Base::Map;

 public:
  PACKATTN_DEVICE LongBackwardBlock(const BackwardParams& params,
                                    const BackwardWorkspace& workspace,
                                    const SegmentRows<kHeadDim>& rows, int first_key)
      : Base(params, workspace, rows, first_key) {}

  PACKATTN_DEVICE void run(Range q_tiles) {
    int row = this->prologue(q_tiles);
    for (LseAndDelta stats = kPrefetchStats ? stats_of(row) : LseAndDelta{};; row -= kBlockM) {
      is_unmasked(row) ? step<true>(row, stats) : step<false>(row, stats);
      if (this->is_last(row)) break;
    }
    ptx::barrier(this->warp_);
    this->epilogue();
  }

 private:
  // Whether the LSE and delta load one step ahead. Two warpgroups have no registers for that.
  static constexpr bool kPrefetchStats = kWarpgroups == 1;
  static constexpr int kRowFrags = 2, kColumns = kHeadDim / kFragSize / (Base::kWarps / 2);

  PACKATTN_DEVICE int first_row_frag() const { return (this->warp_ & 1) * kRowFrags; }
  PACKATTN_DEVICE int first_column() const { return (this->warp_ >> 1) * kColumns; }

  PACKATTN_DEVICE bool is_unmasked(int row) const {
    const Range keys = range_from(ptx::uniform(this->first_key_), Base::kKeys);
    return this->rows_.of_tokens(this->mask_.unmasked_q_range(keys))
        .contains(range_from(row, kBlockM));
  }

  // In an unmasked step every row sees every key, so no fragment is tested.
  template <bool kUnmasked>
  PACKATTN_DEVICE void step(int row, LseAndDelta& stats) {
    const Map map = kUnmasked ? Map::unmasked() : this->map_of(row);
    const VisibleFrags visible = kUnmasked
                                     ? VisibleFrags::unmasked()
                                     : map.row(this->warp_in_group(), this->warpgroup() * kFragsN);
    if (!kPrefetchStats) stats = kUnmasked ? stats_of_whole_tile(row) : stats_of(row);
    ptx::cp_async_wait<0>();
    ptx::barrier(this->warp_);
    if (visible.count) {
      with_count(visible.count,
                 [&](auto count) { compute_ds<decltype(count)::value>(visible, row, stats); });
    }
    this->accumulate_dkv(kUnmasked ? Base::kWarpgroupFrags : this->visible_to_warpgroup(map), row);
    if (kPrefetchStats && !this->is_last(row)) stats = stats_of(row - kBlockM);
    accumulate_d_q(kUnmasked ? Map::kAll : map.visible >> 8 * first_row_frag(), row);
  }

  PACKATTN_DEVICE LseAndDelta stats_of(int row) const {
    const SegmentRows<kHeadDim> rows = this->fresh_rows();
    return {load_stat<&RowStats::lse>(this->workspace_, rows, this->own_row(row), INFINITY),
            load_delta(this->workspace_, rows, this->own_row(row))};
  }

  PACKATTN_DEVICE LseAndDelta stats_of_whole_tile(int row) const {
    const SegmentRows<kHeadDim> rows = this->fresh_rows();
    const RowStats* const x =
        this->workspace_.stats(this->params_, rows.kv_head, rows.segment.offset) +
        (this->own_row(row) + AccFragment::row(0));
    using ptx::load_global_4;
    return {{load_global_4(&x[0].lse), load_global_4(&x[8].lse)},
            {load_global_4(&x[0].delta), load_global_4(&x[8].delta)}};
  }

  template <int kCount>
  PACKATTN_DEVICE void compute_ds(VisibleFrags visible, int row, const LseAndDelta& stats) const {
    AccFragment p[kCount] = {}, dp[kCount];
    fill_rows(dp, stats.delta * -1.0f);
    this->compute_scores(p, visible);
    this->apply_mask(p, visible, row);
    this->accumulate_dp(dp, visible);
    this->compute_p(p, visible, to_base_2(stats.lse));
#pragma unroll
    for (int n = 0; n < kCount; ++n) dp[n] *= p[n];
    this->write_scores(kDsColumn, visible, dp);
  }

  // dq_accum += dS K. `visible` is the step's FragmentMap, from this warp's first row fragment on.
  PACKATTN_DEVICE void accumulate_d_q(uint32_t visible, uint32_t row) const {
    const auto ds = operand_a(this->scores_.from_row_frag(first_row_frag()));
    const auto k = operand_b(this->k_.from_column_frag(first_column()));
    AccFragment d_q[kRowFrags][kColumns] = {};
    unroll<Base::kKeys / kFragSize>([&](auto n) {
      constexpr int kWarpgroup = n / kFragsN, kColumn = kDsColumn + n % kFragsN;
      if (!(visible & 0x101 << n)) return;
      ptx::Fragment columns[kColumns];
      unroll<kColumns>([&](auto c) { columns[c] = k(n, c); });
      unroll<kRowFrags>([&](auto m) {
        if (!(visible & 1 << (8 * m + n))) return;
        const ptx::Fragment frag = ds(Index<kWarpgroup * kFragsM + m>{}, Index<kColumn>{});
#pragma unroll
        for (int c = 0; c < kColumns; ++c) mma_fragment<kElement>(d_q[m][c], frag, columns[c]);
      });
    });
    DqAccumRecord<kHeadDim>* const records =
        records_of(this->workspace_, this->fresh_rows()) + (row / kFragSize + first_row_frag());
#pragma unroll
    for (int m = 0; m < kRowFrags; ++m) {
      if (!(visible >> 8 * m & Map::kRow)) continue;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) add_to_record(records[m], first_column() + c, d_q[m][c]);
    }
  }
};

}  // namespace

template <Element kElement, int kHeadDim, int kWarpgroups>
__global__ void __launch_bounds__(128 * kWarpgroups, 1)
    backward_long_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                         const Plan plan) {
  using Block = typename DkvMainloop<kElement, kHeadDim, kWarpgroups>::Block;
  Block::for_each(params, plan, [&](const WorkTile& work_tile) {
    const SegmentRows<kHeadDim> rows{params, work_tile.document(), work_tile.kv_head};
    LongBackwardBlock<kElement, kHeadDim, kWarpgroups>(params, workspace, rows, work_tile.index)
        .run(work_tile.range);
  });
}

// Rounds dq_accum into dQ. A warp takes 16 rows at a time, with no shared memory or barrier.
template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kPostprocessThreads)
    postprocess_kernel(const BackwardParams params, const BackwardWorkspace workspace,
                       const TileGrid grid) {
  const SegmentTile found = find_tile(
      params, LongTileNumbering<kPostprocessTokens, kLongDocument>{}, grid.tile_number(blockIdx.x));
  const Range tokens = range_from(found.tile * kPostprocessTokens, kPostprocessTokens) &
                       Range{0, found.segment.length};
  if (!workspace.has_dq_accum(found.segment.length) || tokens.empty()) return;
  const SegmentRows<kHeadDim> rows{params, found.segment, grid.kv_head(blockIdx.x)};
  const Range query_rows = rows.of_tokens(tokens);
  for (int row = query_rows.begin + ptx::warp() * kFragSize; row < query_rows.end;
       row += kPostprocessThreads / 32 * kFragSize) {
    convert_record<kElement>(params, rows, records_of(workspace, rows)[row / kFragSize], row);
  }
}

namespace {

// Calls `body(element, head_dim, warpgroups)`, with two warpgroups where shared memory allows.
template <typename Body>
void specialize_long(const AttentionParams& params, const CudaDevice& device, Body body) {
  specialize(params, [&](auto element, auto head_dim) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    constexpr int kBytes = PersistentBlock<kMainloopBytes<kHeadDim, 2>>::kSharedBytes;
    if constexpr (can_accumulate_dq(kHeadDim, false)) {
      if constexpr (kBytes > kLeastSharedMemory) {
        if (kBytes > device.shared_memory) return body(element, head_dim, Constant<1>{});
      }
      body(element, head_dim, Constant<2>{});
    }
  });
}

}  // namespace

Plan make_long_plan(const AttentionParams& params, const BackwardWorkspace& workspace,
                    const CudaDevice& device, Arena& arena) {
  WorkSplit split = workspace.split;
  split.dkv_lengths = {kLongDocument, INT32_MAX}, split.query_lengths = {}, split.pads = false;
  specialize_long(params, device, [&](auto, auto, int warpgroups) {
    split.block_n = Divisor(warpgroups * kBlockN);
  });
  return {params, split, device.multiprocessors, arena};
}

void backward_long(const BackwardParams& params, const BackwardWorkspace& workspace,
                   const Plan& plan, const CudaDevice& device) {
  specialize_long(params, device, [&](auto element, auto head_dim, auto warpgroups) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value, kWarpgroups = decltype(warpgroups)::value;
    using Mainloop = DkvMainloop<kElement, kHeadDim, kWarpgroups>;
    launch(backward_long_kernel<kElement, kHeadDim, kWarpgroups>,
           {plan.blocks, 32 * Mainloop::kWarps, Mainloop::Block::kSharedBytes}, device, params,
           workspace, plan);
    const TileGrid grid(params, LongTileNumbering<kPostprocessTokens, kLongDocument>{});
    launch(postprocess_kernel<kElement, kHeadDim>, {grid.blocks, kPostprocessThreads, 0}, device,
           params, workspace, grid);
  });
}

}  // namespace packattn::sm80
