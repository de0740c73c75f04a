// Writes a plan (plan.cuh), by one block. A counting sort orders the entries, and a scan gives
// their starts.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/backward_workspace.cuh"
#include "common/plan.cuh"

namespace packattn {

class Planner {
 public:
  static constexpr int kThreads = 256;

  PACKATTN_DEVICE Planner(const AttentionParams& params, const Plan& plan)
      : params_(params), plan_(plan), segments_(params.num_segments + 1) {}

  PACKATTN_DEVICE void run() {
    if (plan_.size > segments_) choose_waiting_documents();
    sort_entries();
    count_work_tiles();
  }

 private:
  // The shortest, up to the plan's `waiting_tokens`.
  PACKATTN_DEVICE void choose_waiting_documents() {
    const int tokens = histogram(segments_, [&](int i, int& amount) {
      amount = read_segment(params_, i).length;
      return bucket(amount);
    });
    const Sums longer = exclusive_sum(tokens);
    first_waiting_bucket_ = __syncthreads_count(longer.all - longer.before > plan_.waiting_tokens);
  }

  // Entry `segments_ + i` holds what waits of segment `i`.
  PACKATTN_DEVICE PlanEntry entry(int index) const {
    const bool is_later = index >= segments_;
    const Segment segment = read_segment(params_, index - is_later * segments_);
    const bool waits = bucket(segment.length) >= first_waiting_bucket_ ||
                       (plan_.few_waves && segment.length >= kLongDocument);
    const int later = waits && plan_.size > segments_ ? kQueryWork : kNoWork;
    return {segment, plan_.split.kinds(segment) & (is_later ? later : ~later)};
  }

  PACKATTN_DEVICE void sort_entries() const {
    const int count = histogram(plan_.size, [&](int i, int&) { return bucket(entry(i)); });
    buckets()[threadIdx.x] = exclusive_sum(count).before;
    __syncthreads();
    for (int i = threadIdx.x; i < plan_.size; i += kThreads) {
      const PlanEntry own = entry(i);
      plan_.entries[atomicAdd(buckets() + bucket(own), 1)] = own;
    }
  }

  PACKATTN_DEVICE void count_work_tiles() const {
    int total = 0;
    for (int first = 0; first < plan_.size; first += kThreads) {
      __syncthreads();
      const int i = first + threadIdx.x;
      const PlanEntry own = i < plan_.size ? plan_.entries[i] : PlanEntry{};
      const Sums sums =
          exclusive_sum(own.kinds ? plan_.split.count(params_, own.segment, own.kinds) : 0);
      if (i < plan_.size) plan_.starts[i] = total + sums.before;
      total += sums.all;
    }
    if (threadIdx.x == 0) plan_.starts[plan_.size] = total, *plan_.counter = 0;
  }

  // There is a bucket for each thread, the heaviest first. An octave has eight, from the exponent
  // and three bits of the mantissa.
  static PACKATTN_DEVICE int bucket(float weight) {
    return max(kThreads - 1 - ((__float_as_int(1 + weight) - __float_as_int(1)) >> 20), 0);
  }
  PACKATTN_DEVICE int bucket(const PlanEntry& entry) const {
    return bucket(plan_.split.heaviest(entry.segment.length, entry.kinds));
  }

  static PACKATTN_DEVICE int* buckets() {
    __shared__ int counts[kThreads];
    return counts;
  }

  // Returns the total of this thread's bucket. `bucket_of(index, amount)` may change the amount
  // from 1.
  template <typename BucketOf>
  static PACKATTN_DEVICE int histogram(int size, BucketOf bucket_of) {
    buckets()[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < size; i += kThreads) {
      int amount = 1;
      const int place = bucket_of(i, amount);
      atomicAdd(buckets() + place, amount);
    }
    __syncthreads();
    return buckets()[threadIdx.x];
  }

  struct Sums {
    int before, all;
  };

  static PACKATTN_DEVICE Sums exclusive_sum(int x) {
    using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    Sums sums;
    Scan(storage).ExclusiveSum(x, sums.before, sums.all);
    return sums;
  }

  const AttentionParams& params_;
  const Plan& plan_;
  const int segments_;
  int first_waiting_bucket_ = kThreads;
};

}  // namespace packattn
