// cvt between number formats; cvta and mapa between address spaces.

#include "decoder.h"
#include "numbers.h"

namespace emulator {
namespace {

// Holds every 64-bit integer and every double exactly, so a conversion through it rounds once.
using Exact = long double;

Action between_integers(const Decoder& d, Type to, Type from) {
  const auto convert = [to, from](uint64_t a) {
    return extend(extend(a, from.bits, from.kind == 's'), to.bits, to.kind == 's');
  };
  if (d.term(0).is_wide) return lanewise<uint64_t>(d, convert);
  return lanewise<uint64_t>(d, [convert](uint64_t a) { return uint32_t(convert(a)); });
}

template <typename Half>
Action to_half(Decoder& d, Type to) {
  d.require(d.take("rn"));
  if (!to.is_pair) return lanewise<float>(d, [](float a) { return Half::narrow(a); });
  return lanewise<float, float>(
      d, [](float high, float low) { return Half::narrow(high) << 16 | Half::narrow(low); });
}

Exact value_of(uint64_t bits, Type type) {
  if (type.kind == 's') return int64_t(extend(bits, type.bits, true));
  if (type.kind == 'u') return extend(bits, type.bits, false);
  if (type.is_half()) return type.kind == 'h' ? F16::widen(bits) : Bf16::widen(bits);
  return type.bits == 64 ? std::bit_cast<double>(bits) : as_float(bits);
}

uint64_t bits_of(Exact x, Type type) {
  if (type.is_half()) return type.kind == 'h' ? F16::narrow(x) : Bf16::narrow(x);
  if (type.kind == 'f') return type.bits == 64 ? std::bit_cast<uint64_t>(double(x)) : as_bits(x);
  if (x != x) return 0;
  const Exact end = std::ldexp(Exact{1}, type.bits - (type.kind == 's'));
  if (type.kind == 's') return int64_t(std::clamp(x, -end, end - 1));
  return uint64_t(std::clamp(x, Exact{0}, end - 1));
}

// The forms that are rare in inner loops.
Action any_to_any(Decoder& d, Type to, Type from) {
  const int rounding = d.take_one({"rni", "rzi", "rmi", "rpi"});
  const bool flushes = d.take("ftz") && from.kind == 'f' && from.bits == 32;
  d.take("rn");
  d.require(!to.is_pair && !from.is_pair);
  const auto convert = [=](uint64_t a) {
    Exact x = value_of(flushes ? as_bits(flush(as_float(a))) : a, from);
    if (rounding == 0) x = std::nearbyint(x);
    if (rounding == 1) x = std::trunc(x);
    if (rounding == 2) x = std::floor(x);
    if (rounding == 3) x = std::ceil(x);
    return bits_of(x, to);
  };
  if (d.term(0).is_wide) return lanewise<uint64_t>(d, convert);
  return lanewise<uint64_t>(d, [convert](uint64_t a) { return uint32_t(convert(a)); });
}

Action convert_address(Decoder& d) {
  const bool from_generic = d.take("to");
  const Space space = d.take_space();
  d.require(space != Space::kGeneric && d.take("u64"));
  const uint64_t shift = from_generic ? -window(space) : window(space);
  return lanewise<uint64_t>(d, [shift](uint64_t a) { return a + shift; });
}

// Each block is a cluster of its own, so the only address that can be mapped is its own.
Action map_address(Decoder& d) {
  d.require(d.take("shared::cluster") && d.take("u32"));
  return [to = d.slot(0), address = d.slot(1), rank = d.slot(2)](Warp& w) {
    for_each_lane(w.active, [&](int l) {
      if (w.get(rank, l)) fail(Check::kUnsupported, l, "addresses another block of its cluster");
    });
    w.assign(to, w.registers[address]);
  };
}

}  // namespace

Action decode_conversion(Decoder& d) {
  if (d.is("mapa")) return map_address(d);
  if (d.is("cvta")) return convert_address(d);
  if (!d.is("cvt")) return {};
  const Type to = d.take_type(), from = d.take_type();
  const auto is_f32 = [](Type type) { return type.kind == 'f' && type.bits == 32; };
  if (to.is_integer() && from.is_integer()) return between_integers(d, to, from);
  if (to.is_half() && is_f32(from))
    return to.kind == 'h' ? to_half<F16>(d, to) : to_half<Bf16>(d, to);
  if (is_f32(to) && from.is_half() && d.finished()) {
    if (from.kind == 'h') return lanewise<uint32_t>(d, [](uint32_t a) { return F16::widen(a); });
    return lanewise<uint32_t>(d, [](uint32_t a) { return Bf16::widen(a); });
  }
  return any_to_any(d, to, from);
}

}  // namespace emulator
