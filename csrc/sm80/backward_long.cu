// The backward of long documents in five matmuls, once backward.cu has filled in their records. A
// block takes one tile of keys, and adds its part of dQ to the workspace in whatever order blocks
// arrive. A last launch rounds those sums into dQ.
//
// Roles, shared memory and barriers are those of key_tile.cuh, with two teams where they fit. After
// the sums, each warp multiplies two row pieces of dS by its share of the columns of K. One more
// barrier after the last step frees K for dK. Plain steps and those on an edge have their own code,
// barriers included; all warps of a block take the same one.

#include "common/launch.cuh"
#include "common/workspace.cuh"
#include "sm80/kernels.h"
#include "sm80/key_tile.cuh"

namespace packattn::sm80 {
namespace {

constexpr int kLeastSharedMemory = 99 * 1024;  // sm_86, sm_89 and sm_120
constexpr int kFinishThreads = 256, kFinishTokens = 128;

template <Element kElement, int kDim, int kTeams>
class LongBlock : KeyTile<kElement, kDim, kTeams> {
  using Base = KeyTile<kElement, kDim, kTeams>;
  using Map = typename Base::Map;

 public:
  PACKATTN_DEVICE LongBlock(const Backward& problem, const SlotRows<kDim>& rows, int first_key)
      : Base(problem, rows, first_key), records_(records_of(problem, rows)) {}

  PACKATTN_DEVICE void run() {
    const Range query_rows = this->start();
    const Range plain_rows = this->rows_.of_tokens(
        this->mask_.queries_of_all(range_from(this->first_key_, Base::kKeys)));
    Statistics statistics = kLoadsAhead ? load_statistics(query_rows) : Statistics{};
    for (int row = query_rows.begin; row < query_rows.end; row += kStep) {
      if (plain_rows.holds(range_from(row, kStep))) {
        step<true>({row, query_rows.end}, statistics);
      } else {
        step<false>({row, query_rows.end}, statistics);
      }
    }
    ptx::barrier(this->warp_);
    this->store_sums();
  }

 private:
  // Whether a step's statistics load during the one before. Two teams have no registers for that.
  static constexpr bool kLoadsAhead = kTeams == 1;
  static constexpr int kRowPieces = 2, kColumns = kDim / kPiece / (Base::kWarps / 2);

  PACKATTN_DEVICE int first_row_piece() const { return (this->warp_ & 1) * kRowPieces; }
  PACKATTN_DEVICE int first_column() const { return (this->warp_ >> 1) * kColumns; }

  // Takes the first 64 of `query_rows`. In a plain step
  // every row sees every key. The whole block agrees on that, and the step tests no piece.
  template <bool kPlain>
  PACKATTN_DEVICE void step(Range query_rows, Statistics& statistics) {
    const int row = query_rows.begin;
    const Range later_rows{row + kStep, query_rows.end};
    const Map map = kPlain ? Map::plain() : this->map_of(row);
    const Seen seen = kPlain ? Seen::plain() : map.row(this->member(), this->team() * kStepPieces);
    if (!kLoadsAhead) statistics = load_statistics(query_rows);
    ptx::wait_for_copies<0>();
    ptx::barrier(this->warp_);
    if (seen.count) {
      with_count(seen.count,
                 [&](auto count) { score<decltype(count)::value>(seen, row, statistics); });
    }
    this->add_step(kPlain ? Base::kTeamPieces : this->seen_by_team(map), later_rows);
    if (kLoadsAhead) statistics = load_statistics(later_rows);
    add_d_q(kPlain ? Map::kAll : map.seen >> 8 * first_row_piece(), row);
  }

  PACKATTN_DEVICE Statistics load_statistics(Range query_rows) const {
    const uint32_t own_row = this->own_row(query_rows.begin);
    if (own_row >= static_cast<uint32_t>(query_rows.end)) return {};
    const Statistics* source = records_[own_row / kPiece].statistics + ptx::lane() / 4;
    const float4 x = __ldg(reinterpret_cast<const float4*>(source));
    return {{x.x, x.y}, {x.z, x.w}};
  }

  template <int kCount>
  PACKATTN_DEVICE void score(Seen seen, int row, const Statistics& statistics) const {
    Piece weights[kCount] = {}, d_weights[kCount];
    fill_rows(d_weights, statistics.delta * -1.0f);
    this->compute_scores(weights, seen, row);
    this->compute_weights(weights, d_weights, seen, statistics.lse_log2);
#pragma unroll
    for (int n = 0; n < kCount; ++n) differentiate(d_weights[n], weights[n]);
    this->publish(kDScores, seen, d_weights);
  }

  // `seen` is the step's map, from this warp's first row piece on.
  PACKATTN_DEVICE void add_d_q(uint32_t seen, uint32_t row) const {
    const auto d_scores = left(this->scores_.from_row_piece(first_row_piece()));
    const auto k = right(this->k_.from_column_piece(first_column()));
    Piece d_q[kRowPieces][kColumns] = {};
    unroll<Base::kKeys / kPiece>([&](auto n) {
      constexpr int kTeam = n / kStepPieces, kColumn = kDScores + n % kStepPieces;
      if (!(seen & 0x101 << n)) return;
      ptx::Fragment columns[kColumns];
      unroll<kColumns>([&](auto c) { columns[c] = k(n, c); });
      unroll<kRowPieces>([&](auto m) {
        if (!(seen & 1 << (8 * m + n))) return;
        const ptx::Fragment piece = d_scores(Index<kTeam * kStepPieces + m>{}, Index<kColumn>{});
#pragma unroll
        for (int c = 0; c < kColumns; ++c) multiply_piece<kElement>(d_q[m][c], piece, columns[c]);
      });
    });
    RowPieceRecord<kDim>* const records = records_ + (row / kPiece + first_row_piece());
#pragma unroll
    for (int m = 0; m < kRowPieces; ++m) {
      if (!(seen >> 8 * m & Map::kRow)) continue;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) add_to_record(records[m], first_column() + c, d_q[m][c]);
    }
  }

  RowPieceRecord<kDim>* const records_;
};

}  // namespace

template <Element kElement, int kDim, int kTeams>
__global__ void __launch_bounds__(128 * kTeams, 1)
    backward_long_kernel(const Backward problem, const Grid grid) {
  constexpr int kKeys = KeyTile<kElement, kDim, kTeams>::kKeys;
  const Work work =
      find_work(problem, LongSlots<kKeys, kLongDocument>{}, grid.tile_number(blockIdx.x));
  if (!is_long(problem, work.slot) || work.tile * kKeys >= work.slot.length) return;
  const SlotRows<kDim> rows{problem, work.slot, grid.kv_head(blockIdx.x)};
  LongBlock<kElement, kDim, kTeams>(problem, rows, work.tile * kKeys).run();
}

// A row piece to a warp, with no shared memory or barrier.
template <Element kElement, int kDim>
__global__ void __launch_bounds__(kFinishThreads)
    finish_d_q_kernel(const Backward problem, const Grid grid) {
  const Work work =
      find_work(problem, LongSlots<kFinishTokens, kLongDocument>{}, grid.tile_number(blockIdx.x));
  const Range tokens =
      range_from(work.tile * kFinishTokens, kFinishTokens) & Range{0, work.slot.length};
  if (!is_long(problem, work.slot) || tokens.empty()) return;
  const SlotRows<kDim> rows{problem, work.slot, grid.kv_head(blockIdx.x)};
  const Range query_rows = rows.of_tokens(tokens);
  for (int row = query_rows.begin + ptx::warp() * kPiece; row < query_rows.end;
       row += kFinishThreads / 32 * kPiece) {
    finish_record<kElement>(problem, rows, records_of(problem, rows)[row / kPiece], row);
  }
}

namespace {

template <Element kElement, int kDim, int kTeams>
void launch_long(const Backward& problem, const Device& device) {
  using Keys = KeyTile<kElement, kDim, kTeams>;
  if constexpr (Keys::kSharedBytes > kLeastSharedMemory) {
    if (Keys::kSharedBytes > device.shared_memory) {
      return launch_long<kElement, kDim, kTeams - 1>(problem, device);
    }
  }
  const Grid grid(problem, LongSlots<Keys::kKeys, kLongDocument>{});
  launch(backward_long_kernel<kElement, kDim, kTeams>,
         {grid.blocks, 32 * Keys::kWarps, Keys::kSharedBytes}, device, problem, grid);
}

}  // namespace

void backward_long(const Backward& problem, const Device& device) {
  specialize(problem, [&](auto element, auto dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kDim = decltype(dim)::value;
    launch_long<kElement, kDim, 2>(problem, device);
    const Grid grid(problem, LongSlots<kFinishTokens, kLongDocument>{});
    launch(finish_d_q_kernel<kElement, kDim>, {grid.blocks, kFinishThreads, 0}, device, problem,
           grid);
  });
}

}  // namespace packattn::sm80
