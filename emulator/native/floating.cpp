// Floating-point arithmetic. An .approx instruction gets the host's result, which is more exact.

#include <limits>

#include "decoder.h"
#include "numbers.h"

namespace emulator {
namespace {

// A format says how to apply a function of real numbers to the bits of registers.
template <typename T>
struct Plain {
  using Bits = T;
  using Real = T;
  static T in(T x) { return x; }
  static T apply(auto f, auto... x) { return f(x...); }
};

struct Flushing : Plain<float> {
  static float in(float x) { return flush(x); }
  static float apply(auto f, auto... x) { return flush(f(flush(x)...)); }
};

// Also right for a single element, whose register ignores the upper half.
template <typename Half>
struct Pairs {
  using Bits = uint32_t;
  using Real = float;
  static float in(uint32_t x) { return Half::widen(x); }
  static uint32_t apply(auto f, auto... x) {
    return Half::narrow(f(Half::widen(x)...)) | Half::narrow(f(Half::widen(x >> 16)...)) << 16;
  }
};

template <typename Format>
Action compare(Decoder& d) {
  using B = typename Format::Bits;
  // Each relation is the set of outcomes that satisfy it: less 1, equal 2, greater 4, unordered 8.
  const int outcomes = 1 + d.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                       "equ", "leu", "gtu", "neu", "geu"});
  d.require(outcomes && d.operand(0).terms.size() == 1);
  return lanewise<B, B>(d, [outcomes](B x, B y) {
    const auto a = Format::in(x), b = Format::in(y);
    return ((a < b ? 1 : a == b ? 2 : a > b ? 4 : 8) & outcomes) != 0;
  });
}

template <typename Format>
Action arithmetic(Decoder& d) {
  using B = typename Format::Bits;
  using R = typename Format::Real;
  const auto unary = [&](auto f) {
    return lanewise<B>(d, [f](B a) { return Format::apply(f, a); });
  };
  const auto binary = [&](auto f) {
    return lanewise<B, B>(d, [f](B a, B b) { return Format::apply(f, a, b); });
  };
  if (d.is("setp")) return compare<Format>(d);
  if (d.is("neg")) return unary([](R a) { return -a; });
  if (d.is("abs")) return unary([](R a) { return std::abs(a); });
  if (d.is("copysign")) return binary([](R a, R b) { return std::copysign(b, a); });
  if (d.is("min") || d.is("max")) {
    return binary([is_max = d.is("max"), keeps_nan = d.take("NaN")](R a, R b) {
      const bool a_is_less = (a < b) | ((a == b) & (std::copysign(R{1}, a) < 0));  // -0 < +0
      const R ordered = a_is_less == is_max ? b : a;
      const R unordered = keeps_nan ? std::numeric_limits<R>::quiet_NaN() : a != a ? b : a;
      return (a != a) | (b != b) ? unordered : ordered;
    });
  }

  d.take_one({"rn", "approx", "full"});
  if (d.is("add")) return binary(std::plus<R>());
  if (d.is("sub")) return binary(std::minus<R>());
  if (d.is("mul")) return binary(std::multiplies<R>());
  if (d.is("div")) return binary(std::divides<R>());
  if (d.is("rcp")) return unary([](R a) { return 1 / a; });
  if (d.is("sqrt")) return unary([](R a) { return std::sqrt(a); });
  if (d.is("rsqrt")) return unary([](R a) { return 1 / std::sqrt(a); });
  if (d.is("ex2")) return unary([](R a) { return std::exp2(a); });
  if (d.is("lg2")) return unary([](R a) { return std::log2(a); });
  if (d.is("tanh")) return unary([](R a) { return std::tanh(a); });
  return lanewise<B, B, B>(d, [](B a, B b, B c) {
    return Format::apply([](R x, R y, R z) { return std::fma(x, y, z); }, a, b, c);
  });
}

}  // namespace

Action decode_floating(Decoder& d) {
  for (const char* name : {"add", "sub", "mul", "div", "fma", "neg", "abs", "min", "max",
                           "copysign", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "tanh", "setp"}) {
    if (!d.is(name)) continue;
    const Type type = d.take_type();
    if (type.kind == 'h') return arithmetic<Pairs<F16>>(d);
    if (type.kind == 'B') return arithmetic<Pairs<Bf16>>(d);
    if (type.bits == 64) return arithmetic<Plain<double>>(d);
    return d.take("ftz") ? arithmetic<Flushing>(d) : arithmetic<Plain<float>>(d);
  }
  return {};
}

}  // namespace emulator
