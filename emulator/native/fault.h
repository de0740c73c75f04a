// How a failed check leaves the executor.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

namespace emulator {

// In the order of BY_CHECK in errors.py.
enum class Check { kUnsupported, kAccess, kRace, kDeadlock, kAsync, kUndefined, kAssertion };

// The scheduler adds the block, the warp and the instruction.
struct Fault {
  Check check;
  int lane;  // outside 0 to 31 if the warp as a whole is at fault
  std::string message;
};

constexpr int kWholeWarp = 32;

struct Hex {
  uint64_t value;
  friend std::ostream& operator<<(std::ostream& out, Hex x) {
    return out << "0x" << std::hex << x.value << std::dec;
  }
};

template <typename... Parts>
[[gnu::cold]] std::string text(Parts... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Check check, int lane, Parts... parts) {
  throw Fault{check, lane, text(parts...)};
}

}  // namespace emulator
