// Runs a grid as a GPU would schedule it, with assumed costs. See docs/simulation.md.
#pragma once

#include "kernel.h"

namespace emulator {

// These two are also in library.py.
struct Machine {
  uint32_t multiprocessors, resident_blocks;  // the latter on each multiprocessor
  uint64_t cache_bytes;
  double instructions_per_cycle, flops_per_cycle, bytes_per_cycle;  // of a multiprocessor
  uint32_t saturating_warps;  // fewer warps than this cannot keep a multiprocessor busy
};

struct Schedule {
  double cycles, busy_cycles;  // the latter as a mean over multiprocessors
  uint64_t jobs, empty_jobs, dram_bytes;
  uint64_t instructions, tensor_flops, bytes_requested;
};

// Throws a Failure.
Schedule simulate(const Kernel& kernel, const Launch& launch, const Machine& machine);

}  // namespace emulator
