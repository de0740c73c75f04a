#include "decoder.h"

namespace emulator {
namespace {

const std::map<std::string_view, Type> kTypes = {
    {"b8", {'b', 8}},           {"b16", {'b', 16}},  {"b32", {'b', 32}},         {"b64", {'b', 64}},
    {"u8", {'u', 8}},           {"u16", {'u', 16}},  {"u32", {'u', 32}},         {"u64", {'u', 64}},
    {"s8", {'s', 8}},           {"s16", {'s', 16}},  {"s32", {'s', 32}},         {"s64", {'s', 64}},
    {"f32", {'f', 32}},         {"f64", {'f', 64}},  {"pred", {'p', 32}},        {"f16", {'h', 16}},
    {"f16x2", {'h', 16, true}}, {"bf16", {'B', 16}}, {"bf16x2", {'B', 16, true}}};

}  // namespace

Decoder::Decoder(std::string_view opcode, const std::vector<Operand>& operands)
    : operands_(operands) {
  for (size_t dot; (dot = opcode.rfind('.')) != opcode.npos; opcode = opcode.substr(0, dot)) {
    modifiers_.insert(modifiers_.begin(), opcode.substr(dot + 1));
  }
  name_ = opcode;
}

bool Decoder::take(std::string_view modifier) { return take_one({modifier}) == 0; }

int Decoder::take_one(std::initializer_list<std::string_view> choices) {
  for (auto modifier = modifiers_.begin(); modifier != modifiers_.end(); ++modifier) {
    const auto choice = std::find(choices.begin(), choices.end(), *modifier);
    if (choice == choices.end()) continue;
    modifiers_.erase(modifier);
    return choice - choices.begin();
  }
  return -1;
}

std::string_view Decoder::take_starting(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  }
  return {};
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (kTypes.contains(modifier) && take(modifier)) return kTypes.at(modifier);
  }
  fail(Check::kUnsupported, kWholeWarp, "");
}

Space Decoder::take_space() {
  if (take_one({"global", "const"}) >= 0) return Space::kGlobal;
  if (take_one({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::kShared;
  if (take("local")) return Space::kLocal;
  return take("param") ? Space::kParameter : Space::kGeneric;
}

bool Decoder::has_float_type() const {
  if (modifiers_.empty() || !kTypes.contains(modifiers_.back())) return false;
  const Type type = kTypes.at(modifiers_.back());
  return type.kind == 'f' || type.is_half();
}

void Decoder::require(bool is_supported) const {
  if (!is_supported) fail(Check::kUnsupported, kWholeWarp, "");
}

const Operand& Decoder::operand(int i) const {
  require(i < count() && !operands_[i].terms.empty());
  return operands_[i];
}

std::vector<Slot> Decoder::slots(int i, size_t count) const {
  std::vector<Slot> result;
  for (const Term& term : operand(i).terms) result.push_back(term.slot);
  require(result.size() == count);
  return result;
}

int64_t Decoder::constant(int i) const {
  require(term(i).is_constant);
  return term(i).value;
}

}  // namespace emulator
