// What the backward keeps in global memory between its launches.
//
//   stats      [kv_heads, tokens, group]        the LSE and delta, of the documents that have them
//   partials   [chunks - 1, 2, the shape of k]  dK and dV from all chunks but the first
//   dq_accum   [head sets, Q tiles, 64 rows]    float32 dQ, without the scale
#pragma once

#include <algorithm>

#include "common/arena.h"
#include "common/work_split.cuh"

namespace packattn {

// From this length on, a row is visited so often that its delta is worth a pass of its own, and the
// two GEMMs that dq_accum saves outweigh its memory traffic.
constexpr int kLongDocument = 768;

// Adding dQ up with atomics takes five GEMMs where the deterministic backward takes seven. To keep
// the build short, only the common kernels can.
__host__ __device__ constexpr bool can_accumulate_dq(int head_dim, bool has_softcap) {
  return head_dim % 64 == 0 && !has_softcap;
}

// What the softmax backward needs to know about a row.
struct alignas(8) RowStats {
  float lse, delta;
};

// Two contiguous tensors with the shape of k.
struct KvGradients {
  char *d_k, *d_v;
};

class BackwardWorkspace {
 public:
  BackwardWorkspace(const AttentionParams& params, QTiling q, int block_n, Arena& arena)
      : kv_bytes_(int64_t{params.tokens} * params.kv_heads * params.head_dim * kElementBytes) {
    // Under a narrow window, a long document's rows have as little work as a short one's.
    const bool has_long =
        params.tokens >= kLongDocument && params.window_left + params.window_right >= kLongDocument;
    if (has_long) stats_length_ = kLongDocument;
    // A sink's gradient needs every row's delta, and a score mod leaves no registers to compute it.
    if (params.has_sinks || params.has_softcap) stats_length_ = 1;
    if (has_long && !params.deterministic &&
        can_accumulate_dq(params.head_dim, params.has_softcap)) {
      accum_length_ = kLongDocument;
    }
    split.q = q;
    if (params.group.value >= kMinGroup) {
      split.max_chunks =
          std::min(ceil_div(kKvStreams, Divisor(params.kv_heads)), params.group.value);
    }
    split.min_chunk_tiles = Divisor(ceil_div(kMinChunkSteps, Divisor(q.head_sets)));
    split.block_n = Divisor(block_n);
    split.dkv_lengths = kEveryLength;
    split.query_lengths = {1, accum_length_};
    split.pads = true;

    accum_tiles_ = first_accum_tile(params.tokens);
    stats_ = arena.take<RowStats>(has_stats() ? params.tokens * params.heads : 0);
    partials_ = arena.take<char>((split.max_chunks - 1) * 2 * kv_bytes_);
    dq_accum = arena.take<float>(has_dq_accum() ? accum_rows(params) * params.head_dim : 0);
  }

  WorkSplit split;
  float* dq_accum;

  // For any document of the pack, or for one of this length.
  __host__ PACKATTN_DEVICE bool has_stats(int length = INT32_MAX - 1) const {
    return length >= stats_length_;
  }
  __host__ PACKATTN_DEVICE bool has_dq_accum(int length = INT32_MAX - 1) const {
    return length >= accum_length_;
  }
  bool has_partials() const { return split.max_chunks > 1; }

  // Those of one token's group of heads, and then of the next token's.
  PACKATTN_DEVICE RowStats* stats(const AttentionParams& params, int kv_head, int token) const {
    return stats_ + (kv_head * params.tokens + token) * params.group.value;
  }

  // The first chunk that sees 64 keys stores their gradients in dK and dV, and each later chunk in
  // partials of its own. These are the Q tiles that see the 64 keys around `key`.
  PACKATTN_DEVICE Range tiles_that_see(const Mask& mask, int key) const {
    return split.q.tiles_of(mask.q_range(range_from(key & -kTileRows, kTileRows)));
  }
  PACKATTN_DEVICE KvGradients partials(int chunk) const {
    char* const d_k = partials_ + (chunk - 1) * 2 * kv_bytes_;
    return {d_k, d_k + kv_bytes_};
  }

  // Where a dK/dV work tile stores the 64 keys from `key` on: nowhere, if it sees none of them.
  PACKATTN_DEVICE KvGradients target(const BackwardParams& params, const WorkTile& work_tile,
                                     int key) const {
    const Range tiles = tiles_that_see(Mask(params, work_tile.length), key);
    if (key >= work_tile.length || (tiles & work_tile.range).empty()) return {};
    return tiles.end <= work_tile.range.end ? KvGradients{params.d_k, params.d_v}
                                            : partials(work_tile.chunk);
  }

  // The place in dq_accum of a document's first Q tile. `head_set` counts over all KV heads.
  PACKATTN_DEVICE int accum_tile(int head_set, int offset) const {
    return head_set * accum_tiles_ + first_accum_tile(offset);
  }
  int64_t accum_rows(const AttentionParams& params) const {
    return int64_t{params.kv_heads} * split.q.head_sets * accum_tiles_ * kTileRows;
  }

 private:
  // Chunks make up for a lack of KV heads, to this many. Each costs traffic, so there is at most
  // one for every `kMinChunkSteps` steps of the mainloop. Each costs memory too, which only a group
  // can justify: without one, partials would be several times the size of all the gradients.
  static constexpr int kKvStreams = 8, kMinChunkSteps = 3, kMinGroup = 3;

  // Each long document gets one spare tile, for its partial end.
  __host__ PACKATTN_DEVICE int first_accum_tile(uint32_t offset) const {
    return split.q.tiles_of({int(offset), 0}).begin + offset / kLongDocument;
  }

  int64_t kv_bytes_;
  int stats_length_ = INT32_MAX, accum_length_ = INT32_MAX;
  int accum_tiles_;  // of one head set
  RowStats* stats_;
  char* partials_;
};

}  // namespace packattn
