// Runs a grid with every check on: one block after another, in a shuffled order.

#include <numeric>

#include "block_runner.h"

namespace emulator {

Counters run(const Kernel& kernel, const Launch& launch) {
  constexpr int kLongestTurn = 4096;
  std::mt19937_64 random(launch.seed);
  std::vector<uint64_t> order(launch.blocks());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  BlockRunner runner(kernel, launch);
  for (const uint64_t index : order) {
    for (runner.start(index); !runner.is_done();) runner.run_round(random, kLongestTurn);
  }
  return runner.counters();
}

}  // namespace emulator
