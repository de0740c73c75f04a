// Moves, selections, logic and integer arithmetic. Signed overflow wraps: see -fwrapv in build.py.

#include <algorithm>

#include "decoder.h"

namespace emulator {
namespace {

template <typename T>
using Wider = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t,
                       std::conditional_t<sizeof(T) == 4, int64_t, __int128>>,
    std::conditional_t<sizeof(T) == 2, uint32_t,
                       std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>>>;

Action pack(const Decoder& d, int bits) {
  const std::vector<Slot> parts = d.slots(1, 2);
  return [to = d.slot(0), low = parts[0], high = parts[1], bits](Warp& w) {
    if (bits == 32)
      return w.set(to, [&](int l) { return w.get<uint16_t>(low, l) | w.get(high, l) << 16; });
    w.set(to, [&](int l) { return w.get(low, l) | uint64_t{w.get(high, l)} << 32; });
  };
}

Action unpack(const Decoder& d, int bits) {
  const std::vector<Slot> parts = d.slots(0, 2);
  return [from = d.slot(1), low = parts[0], high = parts[1], bits](Warp& w) {
    const Lanes whole = w.registers[from];
    w.set(high, [&](int l) { return bits == 32 ? whole.bits[l] >> 16 : w.get(from + 1, l); });
    w.assign(low, whole);
  };
}

Action move(Decoder& d) {
  const Type type = d.take_type();
  const int bits = 8 * type.bytes();
  if (d.operand(0).terms.size() > 1) return d.require(bits >= 32), unpack(d, bits);
  if (d.operand(1).terms.size() > 1) return d.require(bits >= 32), pack(d, bits);
  if (type.kind == 'p') return lanewise<uint32_t>(d, [](uint32_t a) { return a != 0; });
  if (bits == 64) return lanewise<uint64_t>(d, [](uint64_t a) { return a; });
  return lanewise<uint32_t>(d, [](uint32_t a) { return a; });
}

template <typename T>
Action bitwise(const Decoder& d, bool is_predicate) {
  const T all = is_predicate ? 1 : ~T{};
  if (d.is("selp"))
    return lanewise<T, T, uint32_t>(d, [](T a, T b, uint32_t c) { return c ? a : b; });
  if (d.is("and")) return lanewise<T, T>(d, [all](T a, T b) { return a & b & all; });
  if (d.is("or")) return lanewise<T, T>(d, [all](T a, T b) { return (a | b) & all; });
  if (d.is("xor")) return lanewise<T, T>(d, [all](T a, T b) { return (a ^ b) & all; });
  return lanewise<T>(d, [all](T a) { return ~a & all; });
}

template <typename T>
Action multiply(Decoder& d) {
  using W = Wider<T>;
  constexpr int kBits = 8 * sizeof(T);
  if (d.take("lo")) {
    if (d.is("mul")) return lanewise<T, T>(d, [](T a, T b) { return T(a * b); });
    return lanewise<T, T, T>(d, [](T a, T b, T c) { return T(a * b + c); });
  }
  if (d.take("hi")) {
    if (d.is("mul")) return lanewise<T, T>(d, [](T a, T b) { return T(W(a) * b >> kBits); });
    return lanewise<T, T, T>(d, [](T a, T b, T c) { return T((W(a) * b >> kBits) + c); });
  }
  if constexpr (kBits < 64) {
    d.require(d.take("wide"));
    if (d.is("mul")) return lanewise<T, T>(d, [](T a, T b) { return W(a) * b; });
    return lanewise<T, T, W>(d, [](T a, T b, W c) { return W(a) * b + c; });
  }
  return {};
}

template <typename T>
Action compare(Decoder& d) {
  d.require(d.operand(0).terms.size() == 1);
  const int relation = d.take_one({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"});
  switch (relation < 6 ? relation : relation - 4) {
    case 0:
      return lanewise<T, T>(d, std::equal_to<T>());
    case 1:
      return lanewise<T, T>(d, std::not_equal_to<T>());
    case 2:
      return lanewise<T, T>(d, std::less<T>());
    case 3:
      return lanewise<T, T>(d, std::less_equal<T>());
    case 4:
      return lanewise<T, T>(d, std::greater<T>());
    case 5:
      return lanewise<T, T>(d, std::greater_equal<T>());
  }
  return {};
}

template <typename T>
Action arithmetic(Decoder& d) {
  using U = uint32_t;
  constexpr U kBits = 8 * sizeof(T);
  constexpr bool kSigned = std::is_signed_v<T>;
  if (d.is("mul") || d.is("mad")) return multiply<T>(d);
  if (d.is("setp")) return compare<T>(d);
  if (d.is("add")) return lanewise<T, T>(d, [](T a, T b) { return T(a + b); });
  if (d.is("sub")) return lanewise<T, T>(d, [](T a, T b) { return T(a - b); });
  if (std::is_same_v<T, int32_t> && (d.is("min") || d.is("max")) && d.take("relu")) {
    return lanewise<T, T>(
        d, [is_max = d.is("max")](T a, T b) { return std::max<T>((a > b) == is_max ? a : b, 0); });
  }
  if (d.is("min")) return lanewise<T, T>(d, [](T a, T b) { return a < b ? a : b; });
  if (d.is("max")) return lanewise<T, T>(d, [](T a, T b) { return a > b ? a : b; });
  if (d.is("neg")) return lanewise<T>(d, [](T a) { return T(-a); });
  if (d.is("abs")) return lanewise<T>(d, [](T a) { return T(a > 0 ? a : -a); });
  // A GPU does not trap on a division by zero, and the host must not either.
  if (d.is("div")) {
    return lanewise<T, T>(d, [](T a, T b) {
      return T(!b ? -1 : kSigned && b == T(-1) ? -a : a / b);
    });
  }
  if (d.is("rem")) {
    return lanewise<T, T>(d, [](T a, T b) {
      return T(!b ? -1 : kSigned && b == T(-1) ? 0 : a % b);
    });
  }
  if (d.is("shl")) return lanewise<T, U>(d, [](T a, U n) { return T(n < kBits ? a << n : 0); });
  if (d.is("shr")) {
    return lanewise<T, U>(d, [](T a, U n) {
      return T(n < kBits ? a >> n : kSigned ? a >> (kBits - 1) : 0);
    });
  }
  using Bits = std::make_unsigned_t<T>;
  if (d.is("popc")) return lanewise<Bits>(d, [](Bits a) { return std::popcount(a); });
  if (d.is("clz")) return lanewise<Bits>(d, [](Bits a) { return std::countl_zero(a); });
  if (d.is("brev")) {
    return lanewise<Bits>(d, [](Bits a) {
      Bits reversed = 0;
      for (U i = 0; i < kBits; ++i) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
  }
  if (d.is("bfind")) {
    return lanewise<T>(d, [as_shift = d.take("shiftamt")](T a) {
      const int zeros = std::countl_zero(Bits(kSigned && a >> (kBits - 1) ? ~a : a));
      return zeros == kBits ? ~0u : as_shift ? zeros : kBits - 1 - zeros;
    });
  }
  if (d.is("bfe")) {
    return lanewise<T, uint8_t, uint8_t>(d, [](T a, U start, U length) {
      const T shifted = start < kBits ? a >> start : kSigned ? a >> (kBits - 1) : 0;
      return T(length ? extend(shifted, std::min(length, U{kBits}), kSigned) : 0);
    });
  }
  if (d.is("bfi")) {
    return lanewise<Bits, Bits, uint8_t, uint8_t>(d, [](Bits field, Bits base, U start, U length) {
      if (start >= kBits) return base;
      const Bits mask = (length < kBits ? (Bits{1} << length) - 1 : ~Bits{}) << start;
      return Bits((base & ~mask) | (field << start & mask));
    });
  }
  return {};
}

Action three_words(Decoder& d) {
  using U = uint32_t;
  d.require(d.take("b32"));
  if (d.is("prmt")) {
    return lanewise<U, U, U>(d, [](U a, U b, U selectors) {
      U result = 0;
      for (int i = 0; i < 4; ++i, selectors >>= 4) {
        const U byte = (selectors & 4 ? b : a) >> 8 * (selectors & 3) & 0xff;
        result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
      }
      return result;
    });
  }
  if (d.is("lop3")) {
    return lanewise<U, U, U, U>(d, [](U a, U b, U c, U table) {
      U result = 0;
      for (int i = 0; i < 8; ++i) {
        result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(table >> i & 1);
      }
      return result;
    });
  }
  const bool left = d.take_one({"l", "r"}) == 0, clamp = d.take_one({"clamp", "wrap"}) == 0;
  return lanewise<U, U, U>(d, [left, clamp](U low, U high, U n) {
    const uint64_t both = uint64_t{high} << 32 | low;
    n = clamp ? std::min(n, 32u) : n & 31;
    return U(left ? both << n >> 32 : both >> n);
  });
}

}  // namespace

Action decode_integer(Decoder& d) {
  if (d.is("mov")) return move(d);
  if (d.is("prmt") || d.is("lop3") || d.is("shf")) return three_words(d);
  for (const char* name : {"selp", "and", "or", "xor", "not"}) {
    if (!d.is(name)) continue;
    const Type type = d.take_type();
    return type.bits == 64 ? bitwise<uint64_t>(d, false) : bitwise<uint32_t>(d, type.kind == 'p');
  }
  if (d.is("add") && d.take("s16x2")) {
    return lanewise<uint32_t, uint32_t>(
        d, [](uint32_t a, uint32_t b) { return ((a >> 16) + (b >> 16)) << 16 | uint16_t(a + b); });
  }
  if (d.has_float_type()) return {};
  for (const char* name : {"add", "sub", "mul", "mad", "div", "rem", "min", "max", "neg", "abs",
                           "shl", "shr", "setp", "popc", "clz", "brev", "bfind", "bfe", "bfi"}) {
    if (!d.is(name)) continue;
    return with_integer(d, d.take_type(), [&]<typename T>(T) { return arithmetic<T>(d); });
  }
  return {};
}

}  // namespace emulator
