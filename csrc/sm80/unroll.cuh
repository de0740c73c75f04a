// Unrolled loops whose index is a type, so that it can become an instruction's immediate offset.
#pragma once

#include <utility>

#include "ptx/warp.cuh"

namespace packattn::sm80 {

template <int kValue>
struct Index {
  PACKATTN_DEVICE constexpr operator int() const { return kValue; }
};

template <typename Body, int... kValues>
PACKATTN_DEVICE void unroll(Body body, std::integer_sequence<int, kValues...>) {
  (body(Index<kValues>{}), ...);
}

// Calls `body` with each index from 0 up to `kCount`.
template <int kCount, typename Body>
PACKATTN_DEVICE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}

}  // namespace packattn::sm80
