// Runs one block at a time, its warps in shuffled turns.
//
// Lanes that diverge become separate paths. The path with the lowest address runs first, and paths
// merge when they reach the same instruction. One that needs the whole warp waits for that.
#pragma once

#include <random>

#include "kernel.h"

namespace emulator {

class BlockRunner {
 public:
  // With a `cache`, the block is one of many in flight, and races go unchecked.
  BlockRunner(const Kernel& kernel, const Launch& launch, Cache* cache = nullptr);
  BlockRunner(const BlockRunner&) = delete;

  void start(uint64_t index);
  // Gives each warp one turn of up to `longest_turn` statements. Throws a Failure.
  void run_round(std::mt19937_64& random, int longest_turn);
  bool is_done() const { return running_.empty(); }

  Counters counters() const;  // summed over the blocks so far
  const Jobs& jobs() const { return block_.jobs; }

 private:
  void create(Warp& w, int index);
  void reset(Warp& w);
  void take_turn(Warp& w, int budget);
  int advance(Warp& w, Path& path, int budget);
  void check_claims(Warp& w, uint32_t pc) const;
  void retire(Warp& w);
  void check_loads_were_awaited() const;
  [[noreturn]] void report_deadlock();

  const Kernel& kernel_;
  const Launch& launch_;
  Block block_;
  uint32_t index_[3];
  uint64_t instructions_at_start_ = 0;
  std::vector<Warp*> running_;
  Warp* current_ = nullptr;
};

}  // namespace emulator
