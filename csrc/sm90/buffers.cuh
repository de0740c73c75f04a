// The backward's shared memory: two rings, and the statistics of each box of queries.
//
//                                                    head size 128    head size 64
//   keys      K, V                                     4 x 32 KB        6 x 16 KB
//   queries   Q, dO, and 16 KB for O and later dS      2 x 48 KB        4 x 32 KB
//   statistics, barriers, mailbox                      under 3 KB
//
// A job on keys holds buffers of keys while queries go by, and a job on queries does the opposite.
// If dQ goes to the workspace, a job on keys also holds a blank buffer of keys for each seat, which
// has just the size of a box of dQ in float32.
#pragma once

#include "sm90/schedule.cuh"
#include "sm90/tile.cuh"

namespace packattn::sm90 {

using ScoreTile = Tile<kTileRows>;  // dS^T of one seat: a key to a row

// LSE in base 2 and delta, for the 64 rows of a box. Rows of zeros have an infinite LSE, and so no
// weight. The four rows that a lane meets as columns of a piece lie together.
struct BoxStatistics {
  enum Kind { kLse, kDelta, kKinds };
  static constexpr uint32_t kBytes = kKinds * kTileRows * sizeof(float);

  uint32_t base;

  PACKATTN_DEVICE void store(Kind kind, uint32_t row, float x) const {
    ptx::store_shared_4(address(kind, row), __float_as_uint(x));
  }

  // For a product with a query in each row.
  PACKATTN_DEVICE PerRow of_rows(Kind kind) const {
    const auto load = [&](int half) {
      return __uint_as_float(ptx::load_shared_4(address(kind, warp_row() + Piece::row(half))));
    };
    return {load(0), load(1)};
  }

  // For a product with a query in each column: the number for each element of a piece.
  PACKATTN_DEVICE Piece of_columns(Kind kind, int piece) const {
    const uint4 x = ptx::load_shared_16(address(kind, piece * kPiece) + ptx::lane() % 4 * 16);
    const float a = __uint_as_float(x.x), b = __uint_as_float(x.y);
    const float c = __uint_as_float(x.z), d = __uint_as_float(x.w);
    return {a, b, a, b, c, d, c, d};
  }

 private:
  PACKATTN_DEVICE uint32_t address(Kind kind, uint32_t row) const {
    const uint32_t place = row / kPiece * kPiece + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    return base + (kind * kTileRows + place) * sizeof(float);
  }
};

constexpr int kDeltaWarps = kTileRows / 32;

template <int kDim>
struct Buffers {
  static constexpr int kKeyBuffers = kDim == 128 ? 4 : 6, kQueryBuffers = kDim == 128 ? 2 : 4;
  static constexpr uint32_t kPairBytes = 2 * Tile<kDim>::kBytes;
  static constexpr uint32_t kScoreBytes = kWorkers * ScoreTile::kBytes;
  static constexpr uint32_t kStatistics = 224 * 1024;
  static constexpr uint32_t kReady = kStatistics + kQueryBuffers * BoxStatistics::kBytes;

  using Keys = Ring<0, kKeyBuffers, kPairBytes, kReady + kQueryBuffers * ptx::Mbarrier::kBytes>;
  using Queries = Ring<Keys::kEnd, kQueryBuffers, kPairBytes + kScoreBytes, Keys::kBarriersEnd>;
  using Jobs = Mailbox<Queries::kBarriersEnd>;

  static constexpr uint32_t kBytes = Jobs::kEnd;
  static_assert(Queries::kEnd == kStatistics && kBytes <= kSharedLimit);
  static_assert(Tile<kDim>::kBytes <= kScoreBytes, "dS takes the place of O");
  static_assert(kPairBytes == kTileRows * kDim * sizeof(float) && kKeyBuffers >= 2 * kWorkers);

  struct KeyBuffer : Keys::Buffer {
    PACKATTN_DEVICE Tile<kDim> k() const { return {this->data()}; }
    PACKATTN_DEVICE Tile<kDim> v() const { return k().next(); }
  };

  struct QueryBuffer : Queries::Buffer {
    PACKATTN_DEVICE Tile<kDim> q() const { return {this->data()}; }
    PACKATTN_DEVICE Tile<kDim> d_out() const { return q().next(); }
    PACKATTN_DEVICE Tile<kDim> out() const { return q().next(2); }
    PACKATTN_DEVICE ScoreTile d_scores(int seat) const { return ScoreTile{out().base}.next(seat); }

    PACKATTN_DEVICE BoxStatistics statistics() const {
      return {ptx::dynamic_shared_memory() + kStatistics + this->index * BoxStatistics::kBytes};
    }

    // Completes after `full`, once the statistics are written and nobody reads O any more.
    PACKATTN_DEVICE ptx::Mbarrier ready() const {
      return {ptx::dynamic_shared_memory() + kReady + this->index * ptx::Mbarrier::kBytes};
    }
    PACKATTN_DEVICE void wait_until_ready() const { ready().wait(this->parity); }

    // A named barrier, passed once dS is written.
    PACKATTN_DEVICE uint32_t d_scores_barrier() const { return 1 + this->index; }
  };

  // The delta warps need not release a buffer, since some worker waits for them before it does.
  static PACKATTN_DEVICE void initialize() {
    Keys::initialize(kWorkerWarps);
    Queries::initialize(kWorkerWarps);
    Jobs::initialize();
#pragma unroll
    for (uint32_t i = 0; i < kQueryBuffers; ++i) QueryBuffer{{i}}.ready().initialize(kDeltaWarps);
  }

  Keys keys;
  Queries queries;
  Jobs mailbox;
};

}  // namespace packattn::sm90
