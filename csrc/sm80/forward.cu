// The forward. A block takes 128 query rows of one document and KV head, with GQA packed into the
// rows. Its mainloop walks their KV range, 64 keys at a time.
//
// Thread roles. Four warps. Warp w owns row fragments w and w + 4 of the eight, so that a document
// of 20 tokens keeps two warps busy. It loads, computes and stores those rows alone, and copies row
// fragment w of each tile of K and V. Where a KV tile is unmasked for both its row fragments, it
// multiplies them together, and every fragment of K and V serves four mma. Elsewhere it takes them
// one by one, skips the key fragments that are fully masked, and applies the mask to those that are
// partly masked. The online softmax rescales lazily (softmax.cuh).
//
// Shared memory, 64 KB, or 32 KB at head dim 64:
//   q   128 rows   warp w has rows 32w to 32w + 32; the epilogue stages O here
//   k    64 rows
//   v    64 rows
//
// Barriers. K and V have a single stage each, and each loads while the other is in use. The loads
// of Q and of the first K and V start together, and for a short document there are no others.
//   1. K has arrived, and nobody reads V any more.   Load V.        S = Q K^T, softmax
//   2. V has arrived, and nobody reads K any more.   Load next K.   O += P V

#include "common/padding.cuh"
#include "common/score_mod.cuh"
#include "common/tile_scheduler.cuh"
#include "sm80/gemm.cuh"
#include "sm80/kernels.h"
#include "sm80/lse.cuh"
#include "sm80/mask.cuh"
#include "sm80/softmax.cuh"

namespace packattn::sm80 {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kFragsPerWarp = 2, kBlockM = kWarps * kFragsPerWarp * kFragSize;
constexpr int kFragsN = kWarps, kBlockN = kFragsN * kFragSize;

template <Element kElement, int kHeadDim, typename ScoreMod>
class ForwardBlock {
 public:
  static constexpr int kSharedBytes = (kBlockM + 2 * kBlockN) * SwizzledTile<kHeadDim>::kRowBytes;
  static_assert(kSharedBytes == kPaddedColumns<kHeadDim> * 512);

  PACKATTN_DEVICE ForwardBlock(const ForwardParams& params, const SegmentRows<kHeadDim>& rows,
                               int first_row)
      : params_(params), rows_(rows), mask_(params, rows.segment.length), first_row_(first_row) {}

  PACKATTN_DEVICE void run() {
    Range keys = mask_.kv_range(rows_.tokens(range_from(first_row_, kBlockM)));
    keys.begin &= -kFragSize;

    load_q();
    load_kv(k_, params_.k, keys.begin, keys.end);
    load_kv(v_, params_.v, keys.begin, keys.end);
    ptx::cp_async_wait<1>();
    if (params_.scale_log2 < 0) negate_q();
    ptx::barrier(warp_);

    const Range unmasked_keys =
        mask_.unmasked_kv_range(tokens(0)) & mask_.unmasked_kv_range(tokens(1));
    for (int key = keys.begin;;) {
      const Range tile = range_from(key, kBlockN);
      // A score mod leaves no registers to take two row fragments at once.
      const bool is_unmasked = ScoreMod::kIsIdentity && unmasked_keys.contains(tile);
      const bool is_first = key == keys.begin, is_last = tile.end >= keys.end;
      ptx::Fragment p[kFragsPerWarp][kFragsN];
      Range visible[kFragsPerWarp] = {};
      if (is_unmasked) {
        softmax_unmasked(p, is_first);
      } else {
#pragma unroll
        for (int m = 0; m < kFragsPerWarp; ++m) {
          visible[m] = softmax_masked(p[m], m, tile, is_first);
        }
      }

      ptx::cp_async_wait<0>();
      ptx::barrier(warp_);
      if (!is_last) load_kv(k_, params_.k, tile.end, keys.end);
      if (is_unmasked) {
        gemm<kElement, kFragsN>(acc_, [&](int m, int n) { return p[m][n]; }, operand_b(v_));
      } else {
#pragma unroll
        for (int m = 0; m < kFragsPerWarp; ++m) gemm_pv_masked(p[m], m, visible[m]);
      }
      if (is_last) break;

      key = tile.end;
      ptx::cp_async_wait<0>();
      ptx::barrier(warp_);
      load_kv(v_, params_.v, key, keys.end);
    }
#pragma unroll
    for (int m = 0; m < kFragsPerWarp; ++m) epilogue(m);
  }

 private:
  static constexpr int kHeadDimFrags = kHeadDim / kFragSize;

  PACKATTN_DEVICE int first_row(int m) const {
    return first_row_ + (warp_ + m * kWarps) * kFragSize;
  }
  PACKATTN_DEVICE Range tokens(int m) const {
    return rows_.tokens(range_from(first_row(m), kFragSize));
  }
  PACKATTN_DEVICE float scale_log2() const { return fabsf(params_.scale_log2); }
  PACKATTN_DEVICE SwizzledTile<kHeadDim> own_q() const {
    return q_.from_row_frag(warp_ * kFragsPerWarp);
  }

  PACKATTN_DEVICE void load_q() const {
    const QueryRows q = rows_.queries(params_.q);
#pragma unroll
    for (int m = 0; m < kFragsPerWarp; ++m) {
      load_frag_rows<kHeadDim>(own_q().from_row_frag(m), q, first_row(m), rows_.document().end);
    }
  }

  // Reading the offset again keeps the pointers to K and V from taking four registers in the loop.
  PACKATTN_DEVICE void load_kv(SwizzledTile<kHeadDim> tile, const StridedTensor& x, int first,
                               int end) const {
    SegmentRows<kHeadDim> rows = rows_;
    rows.segment.offset = ptx::uniform(rows.segment.offset);
    load_frag_rows<kHeadDim>(tile.from_row_frag(warp_), rows.keys(x), first + warp_ * kFragSize,
                             end);
    ptx::cp_async_commit();
  }

  // The softmax needs a positive scale, so the sign of a negative one moves to Q.
  PACKATTN_DEVICE void negate_q() const {
#pragma unroll 1
    for (int m = 0; m < kFragsPerWarp && !tokens(m).empty(); ++m) {
      for_each_chunk<kFragSize, kHeadDim>(
          own_q().from_row_frag(m), ptx::lane(), [](int, int, auto chunk) {
            constexpr uint32_t kSigns = 0x80008000u;
            const uint4 x = chunk.load_chunk();
            ptx::store_shared_16(chunk.address(),
                                 {x.x ^ kSigns, x.y ^ kSigns, x.z ^ kSigns, x.w ^ kSigns});
          });
    }
  }

  PACKATTN_DEVICE void softmax_unmasked(ptx::Fragment (&p)[kFragsPerWarp][kFragsN], bool is_first) {
    AccFragment scores[kFragsPerWarp][kFragsN] = {};
    gemm<kElement, kHeadDimFrags>(scores, operand_a(own_q()), operand_b_transposed(k_));
    PerRow tile_max[kFragsPerWarp];
    bool needs_rescale = false;
#pragma unroll
    for (int m = 0; m < kFragsPerWarp; ++m) {
      tile_max[m] = OnlineSoftmax::lane_max(scores[m]);
      needs_rescale |= softmax_[m].needs_rescale(tile_max[m], scale_log2());
    }
    if (ptx::ballot(needs_rescale)) {
#pragma unroll
      for (int m = 0; m < kFragsPerWarp; ++m) update_max(m, tile_max[m], is_first);
    }
#pragma unroll
    for (int m = 0; m < kFragsPerWarp; ++m) compute_p(p[m], m, scores[m]);
  }

  // Returns the key fragments that row fragment `m` sees. `p` starts at the first of them.
  PACKATTN_DEVICE Range softmax_masked(ptx::Fragment (&p)[kFragsN], int m, Range tile,
                                       bool is_first) {
#pragma unroll
    for (ptx::Fragment& frag : p) frag = {};
    const Range visible = frags_covering(mask_.kv_range(tokens(m)), tile);
    if (visible.empty()) return visible;
    with_count(visible.end - visible.begin, [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      AccFragment scores[kCount] = {};
      gemm_row<kElement, kHeadDimFrags>(scores, operand_a(own_q().from_row_frag(m)),
                                        operand_b_transposed(k_.from_row_frag(visible.begin)));
      modify_scores<ScoreMod>(params_, scores);
      const Range unmasked = mask_.unmasked_kv_range(tokens(m));
      const RowMask row_mask(mask_, params_.group, first_row(m));
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const Range keys = range_from(tile.begin + (visible.begin + n) * kFragSize, kFragSize);
        if (!unmasked.contains(keys)) row_mask.apply(scores[n], keys.begin, -INFINITY);
      }
      const PerRow tile_max = OnlineSoftmax::lane_max(scores);
      if (ptx::ballot(softmax_[m].needs_rescale(tile_max, scale_log2()))) {
        update_max(m, tile_max, is_first);
      }
      compute_p(p, m, scores);
    });
    return visible;
  }

  // In the first tile the accumulator is still zero, and needs no rescaling.
  PACKATTN_DEVICE void update_max(int m, PerRow tile_max, bool is_first) {
    const PerRow rescale = softmax_[m].update_max(tile_max, scale_log2());
    if (!is_first) scale_rows(acc_[m], rescale);
  }

  template <int kCount>
  PACKATTN_DEVICE void compute_p(ptx::Fragment (&p)[kFragsN], int m,
                                 AccFragment (&scores)[kCount]) {
    softmax_[m].exp_and_sum(scores, scale_log2());
#pragma unroll
    for (int n = 0; n < kCount; ++n) p[n] = round_fragment<kElement>(scores[n]);
  }

  PACKATTN_DEVICE void gemm_pv_masked(const ptx::Fragment (&p)[kFragsN], int m, Range visible) {
#pragma unroll
    for (int n = 0; n < kFragsN; ++n) {
      if (n >= visible.end - visible.begin) break;
      gemm_k16<kElement>(acc_[m], p[n], v_.from_row_frag(visible.begin + n));
    }
  }

  PACKATTN_DEVICE void epilogue(int m) {
    if (first_row(m) >= rows_.document().end) return;
    OnlineSoftmax::FinalStats stats = softmax_[m].finalize();
    if (params_.has_sinks) {
      stats.add_sinks(params_, [&](int row) {
        return rows_.first_head() + (first_row(m) + row) % params_.group;
      });
    }
    write_scaled_fragments<kElement>(own_q().from_row_frag(m), acc_[m], stats.inv_sum);
    __syncwarp();
    store_rows<kFragSize, kHeadDim>(rows_.queries(params_.out), own_q().from_row_frag(m),
                                    first_row(m), rows_.document().end);
    store_per_row(params_.lse, rows_, first_row(m), stats.lse);
  }

  const ForwardParams& params_;
  const SegmentRows<kHeadDim> rows_;
  const Mask mask_;
  const int first_row_;
  int warp_ = ptx::warp();

  const SwizzledTile<kHeadDim> q_{ptx::dynamic_shared_memory()};
  const SwizzledTile<kHeadDim> k_ = q_.from_row(kBlockM);
  const SwizzledTile<kHeadDim> v_ = k_.from_row(kBlockN);

  AccFragment acc_[kFragsPerWarp][kHeadDimFrags] = {};
  LazySoftmax softmax_[kFragsPerWarp];
};

}  // namespace

template <Element kElement, int kHeadDim, typename ScoreMod>
__global__ void __launch_bounds__(kThreads, kHeadDim == 64 && ScoreMod::kIsIdentity ? 3 : 2)
    forward_kernel(const ForwardParams params, const TileGrid grid) {
  // In reverse: under a causal mask a document's last tile has the most work, so it starts first.
  const int tile_number = grid.tiles.value - 1 - grid.tile_number(blockIdx.x);
  const SegmentTile found =
      find_tile(params, TileNumbering<kBlockM>{params.group.value}, tile_number);
  const SegmentRows<kHeadDim> rows{params, found.segment, grid.kv_head(blockIdx.x)};
  const Range tile = range_from(found.tile * kBlockM, kBlockM);
  const Range padding = rows.padding() & tile;
  if (!padding.empty()) pad_output<kThreads>(params, rows, padding, threadIdx.x);
  if (tile.begin < rows.document().end) {
    ForwardBlock<kElement, kHeadDim, ScoreMod>(params, rows, tile.begin).run();
  }
}

void forward(const ForwardParams& params, const CudaDevice& device) {
  const TileGrid grid(params, TileNumbering<kBlockM>{params.group.value});
  specialize_with_score_mod(params, [&](auto element, auto head_dim, auto score_mod) {
    using ScoreMod = decltype(score_mod);
    constexpr Element kElement = decltype(element)::value;
    constexpr int kHeadDim = decltype(head_dim)::value;
    launch(forward_kernel<kElement, kHeadDim, ScoreMod>,
           {grid.blocks, kThreads, ForwardBlock<kElement, kHeadDim, ScoreMod>::kSharedBytes},
           device, params, grid);
  });
}

}  // namespace packattn::sm80
