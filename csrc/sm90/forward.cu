// The forward. A job is 128 query rows of one document and bundle, and a sweep over their keys.
//
// Thread roles (schedule.cuh). Warp 0 loads, and warps 1 to 3 write the padding. Each worker holds
// 64 rows of Q and O in registers, and takes the key tiles that those rows see two at a time. While
// it computes the softmax of one pair, the tensor cores add the pair before it to O. An odd tile at
// the end takes a step of its own.
//
// Shared memory is one ring of 224 KB, and 1 KB for barriers and the mailbox. A buffer is two
// tiles, so there are 7 at head size 128 and 14 at 64. Each job queues
//   [Q of seat 0, Q of seat 1]  [K, V]  [K, V] ...
//
// Barriers are those of the ring and the mailbox; the workers never wait for each other. Q is
// released once it is in registers, and a key tile after its product with P.

#include "common/padding.cuh"
#include "sm90/kernels.h"
#include "sm90/matmul.cuh"
#include "sm90/results.cuh"
#include "sm90/schedule.cuh"
#include "sm90/source.cuh"
#include "sm90/sweep.cuh"

namespace packattn::sm90 {

struct ForwardMaps {
  CUtensorMap q, k, v;
};

using ForwardSchedule = Schedule<EverySlot<kWorkers * kTileRows>>;

namespace {

constexpr int kPaddingWarps = kGroupWarps - 1;

template <int kDim>
struct Shared {
  static constexpr uint32_t kRingBytes = 224 * 1024, kBufferBytes = 2 * Tile<kDim>::kBytes;

  using Tiles = Ring<0, kRingBytes / kBufferBytes, kBufferBytes, kRingBytes>;
  using Jobs = Mailbox<Tiles::kBarriersEnd>;

  static constexpr uint32_t kBytes = Jobs::kEnd;
  static_assert(Tiles::kEnd == kRingBytes && kBytes <= kRingBytes + 1024);
  static_assert(Tiles::kBuffers >= 4, "a worker holds two pairs of key tiles");
};

PACKATTN_DEVICE Range tokens_of(const Job& job, Fold fold) {
  return range_from(job.tile * kWorkers * fold.tile_tokens(), kWorkers * fold.tile_tokens());
}

PACKATTN_DEVICE Sweep sweep_of(const Job& job, Fold fold, const Mask& mask) {
  const Range tokens = tokens_of(job, fold), document{0, job.slot.length};
  const int middle = tokens.begin + fold.tile_tokens();
  return {mask, Range{tokens.begin, middle} & document, Range{middle, tokens.end} & document};
}

template <int kDim>
PACKATTN_DEVICE void load_job(const Forward& problem, const ForwardMaps& maps, Fold fold,
                              const Job& job, typename Shared<kDim>::Tiles& ring) {
  const Sweep sweep = sweep_of(job, fold, Mask(problem, job.slot.length));
  if (sweep.first.empty()) return;
  const Source source(problem, job.slot);
  const int head = fold.first_head(job.kv_head, job.part);
  const bool both = !sweep.second.empty();
  ring.fill((1 + both) * Tile<kDim>::kBytes, [&](auto buffer) {
    const Tile<kDim> q{buffer.data()};
    source.load(q, maps.q, {sweep.first, head, fold.log2}, buffer.full());
    if (both) source.load(q.next(), maps.q, {sweep.second, head, fold.log2}, buffer.full());
  });
#pragma unroll 1
  for (int tile = 0; tile < sweep.key_tiles(); ++tile) {
    source.load_keys<kDim>(ring, maps, sweep.key_tile(tile), job.kv_head);
  }
}

// One worker's seat in one job.
template <Element kElement, int kDim>
class ForwardSeat {
  using Tiles = typename Shared<kDim>::Tiles;
  using Buffer = typename Tiles::Buffer;

 public:
  PACKATTN_DEVICE ForwardSeat(const Forward& problem, Fold fold, const Job& job, int seat,
                              Tiles& ring)
      : problem_(problem),
        ring_(ring),
        seat_(seat),
        offset_(job.slot.offset),
        mask_(problem, job.slot.length),
        sweep_(sweep_of(job, fold, mask_)),
        queries_{sweep_.tokens(seat), fold.first_head(job.kv_head, job.part), fold.log2} {}

  PACKATTN_DEVICE void run() {
    if (sweep_.first.empty()) return;
    if (queries_.tokens.empty()) return ring_.skip(1 + sweep_.key_tiles());
    take_queries();
    const Range tiles = sweep_.key_tiles_of(mask_, seat_);
    const int count = tiles.end - tiles.begin;
    ring_.skip(tiles.begin);
    if (count > 1) attend_pairs(range_from(tiles.begin, count & ~1));
    if (count & 1) {
      const Range keys = sweep_.key_tile(tiles.end - 1);
      Box{keys}.is_narrow() ? attend_one<kNarrowPieces>(keys) : attend_one<kTilePieces>(keys);
    }
    ring_.skip(sweep_.key_tiles() - tiles.end);

    const OnlineSoftmax::Result result = softmax_.finish();
    store_rows<kElement>({problem_.out, problem_.heads, offset_}, queries_, out_, result.factor);
    store_lse(problem_, offset_, queries_, result.lse);
  }

 private:
  static constexpr int kDimPieces = kDim / kPiece;

  static PACKATTN_DEVICE Tile<kDim> k(Buffer buffer) { return {buffer.data()}; }
  static PACKATTN_DEVICE Tile<kDim> v(Buffer buffer) { return k(buffer).next(); }

  // The running maximum is taken before scaling, so a negative scale gives its sign to Q.
  PACKATTN_DEVICE void take_queries() {
    const Buffer buffer = ring_.take();
    load_own_rows(q_, Tile<kDim>{buffer.data()}.next(seat_));
    const uint32_t signs = problem_.scale_log2 < 0 ? 0x80008000u : 0;
#pragma unroll
    for (ptx::Fragment& fragment : q_) {
#pragma unroll
      for (uint32_t& pair : fragment.x) pair ^= signs;
    }
    ptx::fence_async_proxy();
    buffer.release();
  }

  PACKATTN_DEVICE void attend_pairs(Range tiles) {
    Piece scores[2][kTilePieces] = {};
    ptx::Fragment weights[2][kTilePieces];
    Buffer held[2] = {ring_.take(), ring_.take()};
    start_scores(scores, held);
    await_products<0>(scores);
    weigh(scores, tiles.begin);
    round_weights(weights, scores);

#pragma unroll 1
    for (int tile = tiles.begin + 2; tile < tiles.end; tile += 2) {
      const Buffer next[2] = {ring_.take(), ring_.take()};
      start_scores(scores, next);
      start_output(weights, held);
      await_products<1>(scores);
      const PerRow factor = weigh(scores, tile);
      // ptxas moves a wait for products to the top of its basic block, which would put the softmax
      // after them. This returns at once, but it is a loop, and so it starts a new block.
      next[1].full().wait(next[1].parity);
      await_output(weights, held);
      scale_rows(out_, factor);
      round_weights(weights, scores);
      held[0] = next[0], held[1] = next[1];
    }
    start_output(weights, held);
    await_output(weights, held);
  }

  template <int kPieces>
  PACKATTN_DEVICE void attend_one(Range keys) {
    Piece scores[1][kPieces] = {};
    ptx::Fragment weights[1][kPieces];
    const Buffer held[1] = {ring_.take()};
    start_scores(scores, held);
    await_products<0>(scores);
    hide_keys(scores[0], mask_, queries_, keys, -INFINITY);
    scale_rows(out_, exponentiate(scores));
    round_weights(weights, scores);
    start_output(weights, held);
    await_output(weights, held);
  }

  template <int kTiles, int kPieces>
  PACKATTN_DEVICE void start_scores(Piece (&scores)[kTiles][kPieces],
                                    const Buffer (&buffers)[kTiles]) {
    begin_products(q_);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) start_dots<kElement>(scores[t], q_, k(buffers[t]));
    ptx::wgmma_commit();
  }

  template <int kTiles, int kPieces>
  PACKATTN_DEVICE void start_output(ptx::Fragment (&weights)[kTiles][kPieces],
                                    const Buffer (&buffers)[kTiles]) {
    begin_products(out_, weights);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) start_weighted_sum<kElement>(out_, weights[t], v(buffers[t]));
    ptx::wgmma_commit();
  }

  template <int kTiles, int kPieces>
  PACKATTN_DEVICE void await_output(ptx::Fragment (&weights)[kTiles][kPieces],
                                    const Buffer (&buffers)[kTiles]) {
    await_products<0>(out_, weights);
#pragma unroll
    for (const Buffer& buffer : buffers) buffer.release();
  }

  // Turns the scores of a pair of tiles into weights, and returns the factor for O.
  PACKATTN_DEVICE PerRow weigh(Piece (&scores)[2][kTilePieces], int tile) {
    const Range first = sweep_.key_tile(tile), second = sweep_.key_tile(tile + 1);
    if (!is_plain(mask_, queries_.tokens, {first.begin, second.end}, 2 * kTileRows)) {
      hide_keys(scores[0], mask_, queries_, first, -INFINITY);
      hide_keys(scores[1], mask_, queries_, second, -INFINITY);
    }
    const PerRow factor = exponentiate(scores);
    pin(scores);
    return factor;
  }

  template <int kTiles, int kPieces>
  PACKATTN_DEVICE PerRow exponentiate(Piece (&scores)[kTiles][kPieces]) {
    auto& side_by_side = reinterpret_cast<Piece(&)[kTiles * kPieces]>(scores);
    return softmax_.weigh(side_by_side, fabsf(problem_.scale_log2));
  }

  template <int kTiles, int kPieces>
  static PACKATTN_DEVICE void round_weights(ptx::Fragment (&weights)[kTiles][kPieces],
                                            const Piece (&scores)[kTiles][kPieces]) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) round_pieces<kElement>(weights[t], scores[t]);
  }

  const Forward& problem_;
  Tiles& ring_;
  const int seat_, offset_;
  const Mask mask_;
  const Sweep sweep_;
  const Box queries_;

  ptx::Fragment q_[kDimPieces];
  Piece out_[kDimPieces] = {};
  OnlineSoftmax softmax_;
};

}  // namespace

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardMaps maps,
                   const __grid_constant__ Forward problem, const Fold fold,
                   const ForwardSchedule schedule) {
  typename Shared<kDim>::Tiles ring;
  typename Shared<kDim>::Jobs mailbox;
  const auto initialize = [&] {
    ring.initialize(kWorkerWarps);
    mailbox.initialize();
  };
  const auto load = [&](const Job& job) {
    if (tokens_of(job, fold).begin >= job.slot.capacity) return;
    mailbox.post(job);
    load_job<kDim>(problem, maps, fold, job, ring);
  };
  const auto pad = [&](const Job& job) {
    if (job.part > 0) return;  // The first bundle's job stands for the whole group.
    const SlotRows<kDim> rows{problem, job.slot, job.kv_head};
    pad_results<32 * kPaddingWarps>(problem, rows, rows.of_tokens(tokens_of(job, fold)),
                                    threadIdx.x - 32);
    __syncwarp();
  };
  const auto support = [&](int warp) {
    warp == 0 ? schedule.run(problem, mailbox, load) : mailbox.for_each(pad);
  };
  const auto work = [&](int seat) {
    mailbox.for_each([&](const Job& job) {
      ForwardSeat<kElement, kDim>(problem, fold, job, seat, ring).run();
      seat ^= 1;
    });
  };
  run_roles(initialize, support, work);
}

void forward(const Forward& problem, const Device& device) {
  const Fold fold(problem.group.value);
  const ForwardSchedule schedule(problem, device, {fold.heads()}, fold.bundles, problem.workspace);
  const ForwardMaps maps{map_queries(problem, problem.q, fold), map_keys(problem, problem.k),
                         map_keys(problem, problem.v)};
  specialize(problem, [&](auto element, auto dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kDim = decltype(dim)::value;
    launch(forward_kernel<kElement, kDim>,
           {schedule.blocks(device), kThreads, Shared<kDim>::kBytes}, device, maps, problem, fold,
           schedule);
  });
}

}  // namespace packattn::sm90
