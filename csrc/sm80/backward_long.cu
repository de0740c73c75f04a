// The non-deterministic backward of long documents, in five GEMMs, after backward.cu has
// preprocessed them. A block takes one KV tile, and adds its part of dQ to dq_accum with atomics.
// The postprocess kernel then rounds dq_accum into dQ.
//
// Thread roles, shared memory and barriers are those of dkv_mainloop.cuh, with two warpgroups where
// shared memory allows. After a step's dK and dV, each warp multiplies 32 rows of dS by its share
// of the columns of K. One more barrier after the last step frees K's shared memory for dK. Masked
// and unmasked steps have separate code, barriers included; all warps of a block take the same one.

#include "common/launch.cuh"
#include "common/tile_scheduler.cuh"
#include "sm80/dkv_mainloop.cuh"
#include "sm80/dq_accum.cuh"
#include "sm80/kernels.h"

namespace packattn::sm80 {
namespace {

constexpr int kLeastSharedMemory = 99 * 1024;  // sm_86, sm_89 and sm_120
constexpr int kPostprocessThreads = 256, kPostprocessTokens = 128;

template <Element kElement, int kHeadDim, int kWarpgroups>
class LongBackwardBlock : DkvMainloop<kElement, kHeadDim, kWarpgroups> {
  using Base = DkvMainloop<kElement, kHeadDim, kWarpgroups>;
  using Map = typename Base::Map;

 public:
  PACKATTN_DEVICE LongBackwardBlock(const BackwardParams& params, const SegmentRows<kHeadDim>& rows,
                                    int first_key)
      : Base(params, rows, first_key), records_(records_of(params, rows)) {}

  PACKATTN_DEVICE void run() {
    const Range query_rows = this->prologue();
    const Range unmasked_rows = this->rows_.of_tokens(
        this->mask_.unmasked_q_range(range_from(this->first_key_, Base::kKeys)));
    RowStats stats = kPrefetchStats ? load_stats(query_rows) : RowStats{};
    for (int row = query_rows.begin; row < query_rows.end; row += kBlockM) {
      if (unmasked_rows.contains(range_from(row, kBlockM))) {
        step<true>({row, query_rows.end}, stats);
      } else {
        step<false>({row, query_rows.end}, stats);
      }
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

  // Takes the first 64 of `query_rows`. In an unmasked step every row sees every key, so no
  // fragment is tested.
  template <bool kUnmasked>
  PACKATTN_DEVICE void step(Range query_rows, RowStats& stats) {
    const int row = query_rows.begin;
    const Range next_rows{row + kBlockM, query_rows.end};
    const Map map = kUnmasked ? Map::unmasked() : this->map_of(row);
    const VisibleFrags visible = kUnmasked
                                     ? VisibleFrags::unmasked()
                                     : map.row(this->warp_in_group(), this->warpgroup() * kFragsN);
    if (!kPrefetchStats) stats = load_stats(query_rows);
    ptx::cp_async_wait<0>();
    ptx::barrier(this->warp_);
    if (visible.count) {
      with_count(visible.count,
                 [&](auto count) { compute_ds<decltype(count)::value>(visible, row, stats); });
    }
    this->accumulate_dkv(kUnmasked ? Base::kWarpgroupFrags : this->visible_to_warpgroup(map),
                         next_rows);
    if (kPrefetchStats) stats = load_stats(next_rows);
    accumulate_d_q(kUnmasked ? Map::kAll : map.visible >> 8 * first_row_frag(), row);
  }

  PACKATTN_DEVICE RowStats load_stats(Range query_rows) const {
    const uint32_t own_row = this->own_row(query_rows.begin);
    if (own_row >= static_cast<uint32_t>(query_rows.end)) return {};
    const RowStats* source = records_[own_row / kFragSize].stats + ptx::lane() / 4;
    const float4 x = __ldg(reinterpret_cast<const float4*>(source));
    return {{x.x, x.y}, {x.z, x.w}};
  }

  template <int kCount>
  PACKATTN_DEVICE void compute_ds(VisibleFrags visible, int row, const RowStats& stats) const {
    AccFragment p[kCount] = {}, dp[kCount];
    fill_rows(dp, stats.delta * -1.0f);
    this->compute_scores(p, visible, row);
    this->compute_p_and_dp(p, dp, visible, stats.lse_log2);
#pragma unroll
    for (int n = 0; n < kCount; ++n) softmax_backward(dp[n], p[n]);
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
    DqAccumRecord<kHeadDim>* const records = records_ + (row / kFragSize + first_row_frag());
#pragma unroll
    for (int m = 0; m < kRowFrags; ++m) {
      if (!(visible >> 8 * m & Map::kRow)) continue;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) add_to_record(records[m], first_column() + c, d_q[m][c]);
    }
  }

  DqAccumRecord<kHeadDim>* const records_;
};

}  // namespace

template <Element kElement, int kHeadDim, int kWarpgroups>
__global__ void __launch_bounds__(128 * kWarpgroups, 1)
    backward_long_kernel(const BackwardParams params, const TileGrid grid) {
  constexpr int kKeys = DkvMainloop<kElement, kHeadDim, kWarpgroups>::kKeys;
  const SegmentTile found =
      find_tile(params, LongTileNumbering<kKeys, kLongDocument>{}, grid.tile_number(blockIdx.x));
  if (!is_long(params, found.segment) || found.tile * kKeys >= found.segment.length) return;
  const SegmentRows<kHeadDim> rows{params, found.segment, grid.kv_head(blockIdx.x)};
  LongBackwardBlock<kElement, kHeadDim, kWarpgroups>(params, rows, found.tile * kKeys).run();
}

// Rounds dq_accum into dQ. A warp takes 16 rows at a time, with no shared memory or barrier.
template <Element kElement, int kHeadDim>
__global__ void __launch_bounds__(kPostprocessThreads)
    postprocess_kernel(const BackwardParams params, const TileGrid grid) {
  const SegmentTile found = find_tile(
      params, LongTileNumbering<kPostprocessTokens, kLongDocument>{}, grid.tile_number(blockIdx.x));
  const Range tokens = range_from(found.tile * kPostprocessTokens, kPostprocessTokens) &
                       Range{0, found.segment.length};
  if (!is_long(params, found.segment) || tokens.empty()) return;
  const SegmentRows<kHeadDim> rows{params, found.segment, grid.kv_head(blockIdx.x)};
  const Range query_rows = rows.of_tokens(tokens);
  for (int row = query_rows.begin + ptx::warp() * kFragSize; row < query_rows.end;
       row += kPostprocessThreads / 32 * kFragSize) {
    convert_record<kElement>(params, rows, records_of(params, rows)[row / kFragSize], row);
  }
}

namespace {

template <Element kElement, int kHeadDim, int kWarpgroups>
void launch_long(const BackwardParams& params, const CudaDevice& device) {
  using Mainloop = DkvMainloop<kElement, kHeadDim, kWarpgroups>;
  if constexpr (Mainloop::kSharedBytes > kLeastSharedMemory) {
    if (Mainloop::kSharedBytes > device.shared_memory) {
      return launch_long<kElement, kHeadDim, kWarpgroups - 1>(params, device);
    }
  }
  const TileGrid grid(params, LongTileNumbering<Mainloop::kKeys, kLongDocument>{});
  launch(backward_long_kernel<kElement, kHeadDim, kWarpgroups>,
         {grid.blocks, 32 * Mainloop::kWarps, Mainloop::kSharedBytes}, device, params, grid);
}

}  // namespace

void backward_long(const BackwardParams& params, const CudaDevice& device) {
  specialize(params, [&](auto element, auto head_dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch_long<kElement, kHeadDim, 2>(params, device);
    const TileGrid grid(params, LongTileNumbering<kPostprocessTokens, kLongDocument>{});
    launch(postprocess_kernel<kElement, kHeadDim>, {grid.blocks, kPostprocessThreads, 0}, device,
           params, grid);
  });
}

}  // namespace packattn::sm80
