// The C functions that library.py calls.

#include <cstdio>

#include "simulation.h"

namespace emulator {

// These two are also in library.py.
struct EncodedTerm {
  uint64_t value;
  int64_t offset;
  uint32_t slot;
  int8_t operand;  // -1 for the guard
  uint8_t bits;    // 0 for a constant
  bool is_negated, is_address;
};

struct Report {
  int32_t check;
  uint32_t line;
  char place[128], message[8192];
};

template <typename Body>
bool succeeds(Report* report, Body body) {
  try {
    body();
    return true;
  } catch (const Failure& failure) {
    report->check = int(failure.fault.check);
    report->line = failure.line;
    std::snprintf(report->place, sizeof report->place, "%s", failure.place.c_str());
    std::snprintf(report->message, sizeof report->message, "%s", failure.fault.message.c_str());
  } catch (const std::exception& error) {
    report->check = int(Check::kUnsupported);
    std::snprintf(report->message, sizeof report->message, "too large for this host (%s)",
                  error.what());
  }
  return false;
}

#pragma GCC visibility push(default)
extern "C" {

Kernel* create_kernel(uint32_t slots) { return new Kernel{.slots = slots}; }

void destroy_kernel(Kernel* kernel) { delete kernel; }

bool append_instruction(Kernel* kernel, const char* opcode, const EncodedTerm* terms, int count,
                        uint32_t line) {
  std::vector<Operand> operands;
  std::vector<Term> guards;
  for (const EncodedTerm* t = terms; t < terms + count; ++t) {
    if (t->operand >= int(operands.size())) {
      operands.resize(t->operand + 1, {{}, t->offset, t->is_address});
    }
    (t->operand < 0 ? guards : operands.back().terms)
        .push_back(
            {t->slot, t->bits == 64 || !t->bits, t->is_negated, !t->bits, t->bits == 1, t->value});
  }
  try {
    kernel->append(opcode, std::move(operands), guards.empty() ? nullptr : guards.data(), line);
    return true;
  } catch (const Fault&) {
    return false;
  }
}

bool launch_kernel(const Kernel* kernel, const Launch* launch, Counters* counters, Report* report) {
  return succeeds(report, [&] { *counters = run(*kernel, *launch); });
}

bool simulate_kernel(const Kernel* kernel, const Launch* launch, const Machine* machine,
                     Schedule* schedule, Report* report) {
  return succeeds(report, [&] { *schedule = simulate(*kernel, *launch, *machine); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
