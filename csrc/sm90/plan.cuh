// What a job of the backward consists of. The loader, the delta warps and the workers all walk it.
//
// Each span of 128 tokens and key head has two jobs:
//   keys      dK and dV of the span. Every box of queries that sees it goes by, in four matmuls. A
//             fifth gives dQ, if the box is local: if it sees no key outside the span. It also
//             gives a part of dQ, to be added up, if the document is in the workspace.
//   queries   dQ of the span's other boxes, two at a time, in three matmuls.
#pragma once

#include "sm90/schedule.cuh"
#include "sm90/sweep.cuh"
#include "sm90/workspace.cuh"

namespace packattn::sm90 {

constexpr int kSpan = kWorkers * kTileRows;

enum Part { kKeys, kQueries, kParts };

class Plan {
 public:
  PACKATTN_DEVICE Plan(const Backward& problem, const Workspace& workspace, Fold fold,
                       const Job& job)
      : mask(problem, job.slot.length),
        offset(job.slot.offset),
        kv_head(job.kv_head),
        is_summed(workspace.holds(job.slot)),
        fold_(fold) {
    // Tile numbers fall with time, and under a causal mask a document's first keys are most work.
    const int spans = static_cast<uint32_t>(job.slot.length + kSpan - 1) / kSpan;
    const bool is_reversed = job.part == kKeys && job.tile < spans;
    const int first = (is_reversed ? spans - 1 - job.tile : job.tile) * kSpan;
    span_ = {first, min(first + kSpan, job.slot.length)};
  }

  const Mask mask;
  const int offset, kv_head;
  const bool is_summed;  // whether dQ goes to the workspace

  // The job on keys.

  PACKATTN_DEVICE bool has_keys() const { return !span_.empty(); }
  PACKATTN_DEVICE int seats() const { return span_.end - span_.begin > kTileRows ? 2 : 1; }

  PACKATTN_DEVICE Range keys(int seat) const {
    const int first = span_.begin + seat * kTileRows;
    return {first, min(first + kTileRows, span_.end)};
  }

  PACKATTN_DEVICE bool sees(Range queries, int seat) const {
    return !(mask.keys_of_any(queries) & keys(seat)).empty();
  }

  PACKATTN_DEVICE bool is_local(Range queries) const {
    return span_.holds(mask.keys_of_any(queries));
  }

  // Calls `visit(queries)` for each box that sees a key of the span.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_step(Visit visit) const {
    const Range tokens = mask.queries_of_any(span_);
    const int step = fold_.tile_tokens();
#pragma unroll 1
    for (int token = tokens.begin & -step; token < tokens.end; token += step) {
#pragma unroll 1
      for (int bundle = 0; bundle < fold_.bundles; ++bundle) visit(box(box_tokens(token), bundle));
    }
  }

  // The job on queries.

  PACKATTN_DEVICE bool has_queries() const {
    return !span_.empty() && !is_summed && !is_local(span_);
  }

  // Calls `visit(sweep, bundle)` for each two boxes of the span, unless both are local.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_sweep(Visit visit) const {
    const int step = fold_.tile_tokens();
#pragma unroll 1
    for (int token = span_.begin; token < span_.end; token += kWorkers * step) {
      const Sweep sweep(mask, unless_local(token), unless_local(token + step));
      if (sweep.keys.empty()) continue;
#pragma unroll 1
      for (int bundle = 0; bundle < fold_.bundles; ++bundle) visit(sweep, bundle);
    }
  }

  // Calls `visit(queries)` for the seats of a sweep that are taken.
  template <typename Visit>
  PACKATTN_DEVICE void for_each_seat(const Sweep& sweep, int bundle, Visit visit) const {
#pragma unroll 1
    for (int seat = 0; seat < kWorkers; ++seat) {
      if (!sweep.tokens(seat).empty()) visit(box(sweep.tokens(seat), bundle));
    }
  }

  PACKATTN_DEVICE Box box(Range tokens, int bundle) const {
    return {tokens, fold_.first_head(kv_head, bundle), fold_.log2};
  }

 private:
  PACKATTN_DEVICE Range box_tokens(int first) const {
    return {first, min(first + fold_.tile_tokens(), mask.length)};
  }

  PACKATTN_DEVICE Range unless_local(int first) const {
    const Range tokens = box_tokens(first);
    return tokens.empty() || is_local(tokens) ? Range{0, 0} : tokens;
  }

  const Fold fold_;
  Range span_;
};

}  // namespace packattn::sm90
