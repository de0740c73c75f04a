// A decoded kernel, and its launch.
#pragma once

#include "decoder.h"

namespace emulator {

struct Instruction {
  enum Kind : uint8_t { kOther, kMove, kWgmma, kBranch, kExit };

  Action action;
  Kind kind = kOther;
  bool is_guarded = false, guard_is_negated = false;
  Slot guard = 0;
  uint32_t line = 0;
  uint32_t target = 0;  // of a branch
};

struct Kernel {
  std::vector<Instruction> instructions;
  std::vector<std::vector<Operand>> operands;  // of each instruction
  std::map<Slot, uint64_t> constants;
  uint32_t slots = 0;

  // Throws a Fault if the instruction is not supported.
  void append(std::string_view opcode, std::vector<Operand> operands, const Term* guard,
              uint32_t line);
};

// The special registers take the first slots, in this order. Also in program.py.
enum Special : Slot {
  kThreadIndex = 0,
  kBlockShape = 3,
  kBlockIndex = 6,
  kGridShape = 9,
  kLaneIndex = 12,
  kWarpIndex,
  kLowerLanes,
};

// Also in library.py.
struct Launch {
  uint32_t grid[3], block[3];
  uint32_t shared_bytes, local_bytes, registers, allocation_count;
  const Span* allocations;
  Span parameters;
  uint64_t seed, instruction_limit;
  bool copies_need_fence;    // whether cp.async writes through the generic proxy
  bool allows_equal_stores;  // whether blocks may store the same value to one place
  bool* reached;             // one for each instruction, set if a thread executes it
  uint64_t* issued;          // one for each instruction: how often a warp has passed it

  int threads() const { return block[0] * block[1] * block[2]; }
  uint64_t blocks() const { return uint64_t{grid[0]} * grid[1] * grid[2]; }
};

// A Fault, with its place.
struct Failure {
  Fault fault;
  std::string place;
  uint32_t line;
};

// Runs every block, one after another. Throws a Failure.
Counters run(const Kernel& kernel, const Launch& launch);

}  // namespace emulator
