// Turns one PTX statement into a closure that executes it for a warp.
#pragma once

#include <initializer_list>
#include <string_view>

#include "machine.h"

namespace emulator {

using Action = std::function<void(Warp&)>;

struct Term {
  Slot slot;
  bool is_wide, is_negated, is_constant, is_predicate;
  uint64_t value;  // of a constant
};

struct Operand {
  std::vector<Term> terms;
  int64_t offset;
  bool is_address;
};

// `[base + offset]`.
struct Address {
  Slot base;
  bool is_wide;
  int64_t offset;

  uint64_t of(const Warp& warp, int lane) const {
    return is_wide ? warp.get<uint64_t>(base, lane) + offset
                   : uint32_t(warp.get(base, lane) + offset);
  }
};

struct Type {
  char kind;  // 'b', 'u', 's', 'f', 'h' for f16, 'B' for bf16, or 'p'
  int bits;   // of one element
  bool is_pair = false;

  bool is_integer() const { return kind == 'b' || kind == 'u' || kind == 's'; }
  bool is_half() const { return kind == 'h' || kind == 'B'; }
  int bytes() const { return bits / 8 * (is_pair ? 2 : 1); }
};

// A family of instructions takes the modifiers that it honours. One that is left over makes the
// instruction unsupported, so none is ever ignored by accident.
class Decoder {
 public:
  Decoder(std::string_view opcode, const std::vector<Operand>& operands);

  bool is(std::string_view name) const { return name_ == name; }
  bool take(std::string_view modifier);
  int take_one(std::initializer_list<std::string_view> choices);  // its index, or -1
  std::string_view take_starting(std::string_view prefix);        // the rest of it
  Type take_type();
  Space take_space();
  bool has_float_type() const;
  bool finished() const { return modifiers_.empty(); }
  void require(bool is_supported) const;

  int count() const { return operands_.size(); }
  const Operand& operand(int i) const;
  const Term& term(int i) const { return operand(i).terms[0]; }
  Slot slot(int i) const { return term(i).slot; }
  std::vector<Slot> slots(int i, size_t count) const;
  Address address(int i) const { return {slot(i), term(i).is_wide, operand(i).offset}; }
  int64_t constant(int i) const;

 private:
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  const std::vector<Operand>& operands_;
};

// Each returns nothing if the instruction is not of its family.
Action decode_integer(Decoder& d);
Action decode_floating(Decoder& d);
Action decode_conversion(Decoder& d);
Action decode_transfer(Decoder& d);
Action decode_collective(Decoder& d);
Action decode_mbarrier(Decoder& d);
Action decode_bulk_copy(Decoder& d);
Action decode_tensor_map(Decoder& d);
Action decode_tensor_core(Decoder& d);

// The action `operand 0 = f(operand 1, operand 2, ...)`, where the inputs have types `In`.
template <typename... In, typename F>
Action lanewise(const Decoder& d, F f) {
  d.require(d.count() == 1 + sizeof...(In));
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) -> Action {
    const std::array<Slot, 1 + sizeof...(In)> slots{d.slot(0), d.slot(1 + kIndex)...};
    return [slots, f](Warp& warp) {
      warp.set(slots[0], [&](int lane) { return f(warp.get<In>(slots[1 + kIndex], lane)...); });
    };
  }(std::index_sequence_for<In...>{});
}

// Calls `body` with a value of the C++ type for an integer type of 16 bits or more.
template <typename Body>
Action with_integer(const Decoder& d, Type type, Body body) {
  d.require(type.is_integer() && type.bits >= 16);
  const bool is_signed = type.kind == 's';
  if (type.bits == 16) return is_signed ? body(int16_t{}) : body(uint16_t{});
  if (type.bits == 32) return is_signed ? body(int32_t{}) : body(uint32_t{});
  return is_signed ? body(int64_t{}) : body(uint64_t{});
}

// The low `bits` of `x`, with or without their sign.
inline uint64_t extend(uint64_t x, int bits, bool is_signed) {
  x <<= 64 - bits;
  return is_signed ? uint64_t(int64_t(x) >> (64 - bits)) : x >> (64 - bits);
}

}  // namespace emulator
