// The forward. A block takes 128 query rows of one document and key head, and walks over their keys
// 64 at a time.
//
// Thread roles. Four warps. Warp w owns row pieces w and w + 4 of the eight, so that a document of
// 20 tokens keeps two warps busy. It loads, computes and stores those rows alone, and copies piece
// w of each tile of K and V. Where both its pieces see the whole key tile it multiplies them
// together, and every fragment of K and V serves four mma. Elsewhere it takes them one by one,
// skips the key pieces that they do not see, and masks those that they see in part. A row's
// shift trails its highest score by up to 2^6 in weight, so few tiles rescale the output.
//
// Shared memory, in rows of one head: 64 KB at head size 128 and 32 KB at 64.
//   q   128   warp w has rows 32w to 32w + 32; the output leaves through them
//   k    64
//   v    64
//
// Barriers. K and V have one buffer each, and each loads while the other is in use. Q and the first
// tiles of both are requested at once, which is all that a short document has.
//   1. K has landed, and nobody reads V any more.   Request V.        S = Q K^T, softmax
//   2. V has landed, and nobody reads K any more.   Request next K.   O += P V

#include "common/launch.cuh"
#include "common/mask.cuh"
#include "common/padding.cuh"
#include "common/statistics.cuh"
#include "sm80/kernels.h"
#include "sm80/matmul.cuh"

namespace packattn::sm80 {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kOwnPieces = 2, kRows = kWarps * kOwnPieces * kPiece;
constexpr int kKeyPieces = kWarps, kKeys = kKeyPieces * kPiece;

template <Element kElement, int kDim>
class ForwardBlock {
 public:
  static constexpr int kSharedBytes = (kRows + 2 * kKeys) * Tile<kDim>::kRowBytes;
  static_assert(kSharedBytes == kDim * 512);

  PACKATTN_DEVICE ForwardBlock(const Forward& problem, const SlotRows<kDim>& rows, int first_row)
      : problem_(problem), rows_(rows), mask_(problem, rows.slot.length), first_row_(first_row) {}

  PACKATTN_DEVICE void run() {
    Range keys = mask_.keys_of_any(rows_.tokens(range_from(first_row_, kRows)));
    keys.begin &= -kPiece;

    request_queries();
    request_keys(k_, problem_.k, keys.begin, keys.end);
    request_keys(v_, problem_.v, keys.begin, keys.end);
    ptx::wait_for_copies<1>();
    if (problem_.scale_log2 < 0) negate_queries();
    ptx::barrier(warp_);

    const Range plain_keys = mask_.keys_of_all(tokens(0)) & mask_.keys_of_all(tokens(1));
    for (int key = keys.begin;;) {
      const Range tile = range_from(key, kKeys);
      const bool is_plain = plain_keys.holds(tile);
      const bool is_first = key == keys.begin, is_last = tile.end >= keys.end;
      ptx::Fragment weights[kOwnPieces][kKeyPieces];
      Range seen[kOwnPieces] = {};
      if (is_plain) {
        weigh_plain(weights, is_first);
      } else {
#pragma unroll
        for (int m = 0; m < kOwnPieces; ++m) seen[m] = weigh_edge(weights[m], m, tile, is_first);
      }

      ptx::wait_for_copies<0>();
      ptx::barrier(warp_);
      if (!is_last) request_keys(k_, problem_.k, tile.end, keys.end);
      if (is_plain) {
        multiply<kElement, kKeyPieces>(
            out_, [&](int m, int n) { return weights[m][n]; }, right(v_));
      } else {
#pragma unroll
        for (int m = 0; m < kOwnPieces; ++m) add_edge(weights[m], m, seen[m]);
      }
      if (is_last) break;

      key = tile.end;
      ptx::wait_for_copies<0>();
      ptx::barrier(warp_);
      request_keys(v_, problem_.v, key, keys.end);
    }
#pragma unroll
    for (int m = 0; m < kOwnPieces; ++m) store_results(m);
  }

 private:
  static constexpr int kDimPieces = kDim / kPiece;

  PACKATTN_DEVICE int first_row(int m) const { return first_row_ + (warp_ + m * kWarps) * kPiece; }
  PACKATTN_DEVICE Range tokens(int m) const {
    return rows_.tokens(range_from(first_row(m), kPiece));
  }
  PACKATTN_DEVICE float scale_log2() const { return fabsf(problem_.scale_log2); }
  PACKATTN_DEVICE Tile<kDim> own_q() const { return q_.from_row_piece(warp_ * kOwnPieces); }

  PACKATTN_DEVICE void request_queries() const {
    const QueryRows q = rows_.queries(problem_.q);
#pragma unroll
    for (int m = 0; m < kOwnPieces; ++m) {
      load_piece<kDim>(own_q().from_row_piece(m), q, first_row(m), rows_.document().end);
    }
  }

  // Reading the offset anew keeps the two pointers from taking four registers through the loop.
  PACKATTN_DEVICE void request_keys(Tile<kDim> tile, const Strided& x, int first, int end) const {
    SlotRows<kDim> rows = rows_;
    rows.slot.offset = ptx::uniform(rows.slot.offset);
    load_piece<kDim>(tile.from_row_piece(warp_), rows.keys(x), first + warp_ * kPiece, end);
    ptx::commit_copies();
  }

  // The running maximum is taken before scaling, so a negative scale gives its sign to Q.
  PACKATTN_DEVICE void negate_queries() const {
#pragma unroll 1
    for (int m = 0; m < kOwnPieces && !tokens(m).empty(); ++m) {
      for_each_chunk<kPiece, kDim>(
          own_q().from_row_piece(m), ptx::lane(), [](int, int, auto place) {
            constexpr uint32_t kSigns = 0x80008000u;
            const uint4 x = place.load_chunk();
            ptx::store_shared_16(place.address(),
                                 {x.x ^ kSigns, x.y ^ kSigns, x.z ^ kSigns, x.w ^ kSigns});
          });
    }
  }

  PACKATTN_DEVICE void weigh_plain(ptx::Fragment (&weights)[kOwnPieces][kKeyPieces],
                                   bool is_first) {
    Piece scores[kOwnPieces][kKeyPieces] = {};
    multiply<kElement, kDimPieces>(scores, left(own_q()), right_transposed(k_));
    PerRow highest[kOwnPieces];
    bool is_outgrown = false;
#pragma unroll
    for (int m = 0; m < kOwnPieces; ++m) {
      highest[m] = OnlineSoftmax::highest_of(scores[m]);
      is_outgrown |= softmax_[m].is_outgrown(highest[m], scale_log2());
    }
    if (ptx::ballot(is_outgrown)) {
#pragma unroll
      for (int m = 0; m < kOwnPieces; ++m) raise_shift(m, highest[m], is_first);
    }
#pragma unroll
    for (int m = 0; m < kOwnPieces; ++m) weigh(weights[m], m, scores[m]);
  }

  // Returns the key pieces that row piece `m` sees. `weights` starts at the first of them.
  PACKATTN_DEVICE Range weigh_edge(ptx::Fragment (&weights)[kKeyPieces], int m, Range tile,
                                   bool is_first) {
#pragma unroll
    for (ptx::Fragment& piece : weights) piece = {};
    const Range seen = pieces_holding(mask_.keys_of_any(tokens(m)), tile);
    if (seen.empty()) return seen;
    with_count(seen.end - seen.begin, [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      Piece scores[kCount] = {};
      multiply_row<kElement, kDimPieces>(scores, left(own_q().from_row_piece(m)),
                                         right_transposed(k_.from_row_piece(seen.begin)));
      const Range unmasked = mask_.keys_of_all(tokens(m));
      const RowMask row_mask(mask_, problem_.group, first_row(m));
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const Range keys = range_from(tile.begin + (seen.begin + n) * kPiece, kPiece);
        if (!unmasked.holds(keys)) row_mask.apply(scores[n], keys.begin, -INFINITY);
      }
      const PerRow highest = OnlineSoftmax::highest_of(scores);
      if (ptx::ballot(softmax_[m].is_outgrown(highest, scale_log2())))
        raise_shift(m, highest, is_first);
      weigh(weights, m, scores);
    });
    return seen;
  }

  // In the first tile the output is still zero.
  PACKATTN_DEVICE void raise_shift(int m, PerRow highest, bool is_first) {
    const PerRow factor = softmax_[m].raise_shift(highest, scale_log2());
    if (!is_first) scale_rows(out_[m], factor);
  }

  template <int kCount>
  PACKATTN_DEVICE void weigh(ptx::Fragment (&weights)[kKeyPieces], int m, Piece (&scores)[kCount]) {
    softmax_[m].weigh_as_shifted(scores, scale_log2());
#pragma unroll
    for (int n = 0; n < kCount; ++n) weights[n] = round_piece<kElement>(scores[n]);
  }

  PACKATTN_DEVICE void add_edge(const ptx::Fragment (&weights)[kKeyPieces], int m, Range seen) {
#pragma unroll
    for (int n = 0; n < kKeyPieces; ++n) {
      if (n >= seen.end - seen.begin) break;
      add_weighted_rows<kElement>(out_[m], weights[n], v_.from_row_piece(seen.begin + n));
    }
  }

  PACKATTN_DEVICE void store_results(int m) {
    if (first_row(m) >= rows_.document().end) return;
    const OnlineSoftmax::Result result = softmax_[m].finish();
    stage_scaled<kElement>(own_q().from_row_piece(m), out_[m], result.factor);
    __syncwarp();
    store_rows<kPiece, kDim>(rows_.queries(problem_.out), own_q().from_row_piece(m), first_row(m),
                             rows_.document().end);
    store_per_row(problem_.lse, rows_, first_row(m), result.lse);
  }

  const Forward& problem_;
  const SlotRows<kDim> rows_;
  const Mask mask_;
  const int first_row_;
  int warp_ = ptx::warp();

  const Tile<kDim> q_{ptx::dynamic_shared_memory()};
  const Tile<kDim> k_ = q_.from_row(kRows);
  const Tile<kDim> v_ = k_.from_row(kKeys);

  Piece out_[kOwnPieces][kDimPieces] = {};
  OnlineSoftmax softmax_[kOwnPieces];
};

}  // namespace

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads, kDim == 64 ? 3 : 2)
    forward_kernel(const Forward problem, const Grid grid) {
  // Backwards: under a causal mask a document's last tile is its longest job, and should start
  // first.
  const int tile_number = grid.tiles.value - 1 - grid.tile_number(blockIdx.x);
  const Work work = find_work(problem, EverySlot<kRows>{problem.group.value}, tile_number);
  const SlotRows<kDim> rows{problem, work.slot, grid.kv_head(blockIdx.x)};
  const Range tile = range_from(work.tile * kRows, kRows);
  pad_results<kThreads>(problem, rows, tile, threadIdx.x);
  if (tile.begin < rows.document().end)
    ForwardBlock<kElement, kDim>(problem, rows, tile.begin).run();
}

void forward(const Forward& problem, const Device& device) {
  const Grid grid(problem, EverySlot<kRows>{problem.group.value});
  specialize(problem, [&](auto element, auto dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kDim = decltype(dim)::value;
    launch(forward_kernel<kElement, kDim>,
           {grid.blocks, kThreads, ForwardBlock<kElement, kDim>::kSharedBytes}, device, problem,
           grid);
  });
}

}  // namespace packattn::sm80
