// The operations of atom, red and the reducing bulk copies.
#pragma once

#include "decoder.h"
#include "numbers.h"

namespace emulator {

// In the order of `take_reduction`.
enum class Reduction { kNone = -1, kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kIncrement };

inline Reduction take_reduction(Decoder& d) {
  return Reduction(d.take_one({"add", "min", "max", "and", "or", "xor", "exch", "inc"}));
}

// Takes and returns the bits of one value of `type`.
inline uint64_t reduce(Reduction reduction, Type type, uint64_t a, uint64_t b) {
  if (reduction == Reduction::kExchange) return b;
  if (type.is_pair) {
    const Type half{type.kind, 16};
    return reduce(reduction, half, a, b) | reduce(reduction, half, a >> 16, b >> 16) << 16;
  }
  const auto real = [&](auto x, auto y) {
    return reduction == Reduction::kAdd   ? x + y
           : reduction == Reduction::kMin ? std::fmin(x, y)
                                          : std::fmax(x, y);
  };
  if (type.kind == 'h') return F16::narrow(real(F16::widen(a), F16::widen(b)));
  if (type.kind == 'B') return Bf16::narrow(real(Bf16::widen(a), Bf16::widen(b)));
  if (type.kind == 'f' && type.bits == 32) {
    return as_bits(flush(real(flush(as_float(a)), flush(as_float(b)))));
  }
  if (type.kind == 'f') {
    return std::bit_cast<uint64_t>(real(std::bit_cast<double>(a), std::bit_cast<double>(b)));
  }
  const bool is_signed = type.kind == 's';
  a = extend(a, type.bits, is_signed), b = extend(b, type.bits, is_signed);
  const bool a_is_less = is_signed ? int64_t(a) < int64_t(b) : a < b;
  switch (reduction) {
    case Reduction::kMin:
      return a_is_less ? a : b;
    case Reduction::kMax:
      return a_is_less ? b : a;
    case Reduction::kAnd:
      return a & b;
    case Reduction::kOr:
      return a | b;
    case Reduction::kXor:
      return a ^ b;
    case Reduction::kIncrement:
      return a_is_less ? a + 1 : 0;
    default:
      return a + b;
  }
}

// Returns what was at `place` before.
inline uint64_t reduce_into(uint8_t* place, Reduction reduction, Type type, uint64_t value) {
  uint64_t old = 0;
  std::memcpy(&old, place, type.bytes());
  const uint64_t result = reduce(reduction, type, old, value);
  std::memcpy(place, &result, type.bytes());
  return old;
}

}  // namespace emulator
