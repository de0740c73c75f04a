// The backward's shared memory: two pipelines, and the LSE and delta of each Q stage.
//
//                 a stage holds                           head dim 128   head dim 64
//   KV pipeline   K, V                                      4 x 32 KB      6 x 16 KB
//   Q pipeline    Q, dO, and 16 KB for O and later dS       2 x 48 KB      4 x 32 KB
//   LSE, delta, barriers, work queue                        under 3 KB
//
// A dK/dV work tile holds its KV stages while Q tiles stream through, and a query work tile streams
// KV tiles. If dQ goes to dq_accum, a dK/dV work tile also holds one empty KV stage per consumer,
// to stage dQ in: it has exactly the size of a float32 tile of dQ.
#pragma once

#include "sm90/tile.cuh"
#include "sm90/tile_scheduler.cuh"

namespace packattn::sm90 {

using DsTile = TmaTile<kTileRows>;  // dS^T of one consumer, with a key in each row

// The LSE, in base 2, and delta of a Q tile's 64 rows. Zero-filled rows and the gap have an
// infinite LSE, so their probabilities are 0. The four rows that are a lane's columns in a fragment
// of S^T are stored together, for one 16-byte load.
struct TileStats {
  enum Stat { kLse, kDelta, kNumStats };
  static constexpr uint32_t kBytes = kNumStats * kTileRows * sizeof(float);

  uint32_t base;

  PACKATTN_DEVICE void store(Stat stat, uint32_t row, float x) const {
    ptx::store_shared_4(address(stat, row), __float_as_uint(x));
  }

  // For S, which has a query in each row.
  PACKATTN_DEVICE PerRow of_rows(Stat stat) const {
    const auto load = [&](int half) {
      return __uint_as_float(
          ptx::load_shared_4(address(stat, warp_row() + AccFragment::row(half))));
    };
    return {load(0), load(1)};
  }

  // For S^T, which has a query in each column: the value for each element of a fragment.
  PACKATTN_DEVICE AccFragment of_columns(Stat stat, int frag) const {
    const uint4 x = ptx::load_shared_16(address(stat, frag * kFragSize) + ptx::lane() % 4 * 16);
    const float a = __uint_as_float(x.x), b = __uint_as_float(x.y);
    const float c = __uint_as_float(x.z), d = __uint_as_float(x.w);
    return {a, b, a, b, c, d, c, d};
  }

 private:
  PACKATTN_DEVICE uint32_t address(Stat stat, uint32_t row) const {
    const uint32_t place =
        row / kFragSize * kFragSize + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    return base + (stat * kTileRows + place) * sizeof(float);
  }
};

constexpr int kDeltaWarps = kTileRows / 32;

template <int kHeadDim>
struct BackwardStorage {
  static constexpr int kKvStages = kHeadDim > 64 ? 4 : 6, kQStages = kHeadDim > 64 ? 2 : 4;
  static constexpr uint32_t kPairBytes = 2 * TmaTile<kHeadDim>::kBytes;
  static constexpr uint32_t kDsBytes = kConsumers * DsTile::kBytes;
  static constexpr uint32_t kStatsOffset = 224 * 1024;
  static constexpr uint32_t kReadyOffset = kStatsOffset + kQStages * TileStats::kBytes;

  using KvPipeline =
      Pipeline<0, kKvStages, kPairBytes, kReadyOffset + kQStages * ptx::MbarrierPtr::kBytes>;
  using QPipeline =
      Pipeline<KvPipeline::kEnd, kQStages, kPairBytes + kDsBytes, KvPipeline::kBarriersEnd>;
  using Queue = WorkQueue<QPipeline::kBarriersEnd>;

  static constexpr uint32_t kBytes = Queue::kEnd;
  static_assert(QPipeline::kEnd == kStatsOffset && kBytes <= kSharedLimit);
  static_assert(TmaTile<kHeadDim>::kBytes <= kDsBytes, "dS takes the place of O");
  static_assert(kPairBytes >= kTileRows * kHeadDim * sizeof(float) && kKvStages >= 2 * kConsumers);

  struct KvStage : KvPipeline::StageRef {
    PACKATTN_DEVICE TmaTile<kHeadDim> k() const { return {this->data()}; }
    PACKATTN_DEVICE TmaTile<kHeadDim> v() const { return k().next(); }
  };

  struct QStage : QPipeline::StageRef {
    PACKATTN_DEVICE TmaTile<kHeadDim> q() const { return {this->data()}; }
    PACKATTN_DEVICE TmaTile<kHeadDim> d_out() const { return q().next(); }
    PACKATTN_DEVICE TmaTile<kHeadDim> out() const { return q().next(2); }
    PACKATTN_DEVICE DsTile ds(int consumer) const { return DsTile{out().base}.next(consumer); }

    PACKATTN_DEVICE TileStats stats() const {
      return {ptx::dynamic_shared_memory() + kStatsOffset + this->index * TileStats::kBytes};
    }

    // Completes after `full`, once the LSE and delta are written and nobody reads O any more.
    PACKATTN_DEVICE ptx::MbarrierPtr ready() const {
      return {ptx::dynamic_shared_memory() + kReadyOffset + this->index * ptx::MbarrierPtr::kBytes};
    }
    PACKATTN_DEVICE void wait_until_ready() const { ready().wait(this->parity); }

    // A named barrier, passed once dS is written.
    PACKATTN_DEVICE uint32_t ds_barrier() const { return 1 + this->index; }
  };

  // The delta warps need not release a stage, since a consumer waits for them before it does.
  static PACKATTN_DEVICE void initialize(const PackGqa& gqa) {
    KvPipeline::initialize(kConsumerWarps);
    QPipeline::initialize(kConsumerWarps);
    Queue::initialize();
#pragma unroll
    for (uint32_t i = 0; i < kQStages; ++i) QStage{{i}}.ready().initialize(kDeltaWarps);

    // The gaps of Q and dO are summed over in dK and dV. Nothing writes to them after this.
    constexpr int kChunks = kPaddedColumns<kHeadDim> / 8;
#pragma unroll 1
    for (uint32_t i = gqa.tile_rows * kChunks; i < kTileRows * kChunks; ++i) {
#pragma unroll
      for (uint32_t stage = 0; stage < kQStages; ++stage) {
        ptx::store_shared_16(QStage{{stage}}.q().chunk(i / kChunks, i % kChunks), {});
        ptx::store_shared_16(QStage{{stage}}.d_out().chunk(i / kChunks, i % kChunks), {});
      }
    }
  }

  KvPipeline kv_pipeline;
  QPipeline q_pipeline;
  Queue work_queue;
};

}  // namespace packattn::sm90
