#include "simulation.h"

#include <queue>

#include "block_runner.h"

namespace emulator {
namespace {

constexpr int kLongestTurn = 256;  // statements: about a step of a main loop

struct Resident {
  std::unique_ptr<BlockRunner> runner;
  double service = 0;  // the cycles that it has had. The one with the fewest runs next.
};

class Simulation {
 public:
  Simulation(const Kernel& kernel, const Launch& launch, const Machine& machine)
      : launch_(launch),
        machine_(machine),
        random_(launch.seed),
        cache_(machine.cache_bytes,
               GlobalMemory::lines(launch.allocations, launch.allocation_count)),
        residents_(machine.multiprocessors) {
    const uint64_t slots = uint64_t{machine.multiprocessors} * machine.resident_blocks;
    for (; next_block_ < std::min(slots, launch.blocks()); ++next_block_) {
      auto runner = std::make_unique<BlockRunner>(kernel, launch, &cache_);
      runner->start(next_block_);
      residents_[next_block_ % machine.multiprocessors].push_back({std::move(runner)});
    }
  }

  Schedule run() {
    using Event = std::pair<double, uint32_t>;  // a time and a multiprocessor
    std::priority_queue<Event, std::vector<Event>, std::greater<>> events;
    for (uint32_t sm = 0; sm < machine_.multiprocessors; ++sm) events.emplace(0, sm);
    while (!events.empty()) {
      const auto [time, sm] = events.top();
      events.pop();
      schedule_.cycles = time;
      replace_finished(residents_[sm]);
      if (!residents_[sm].empty()) events.emplace(time + step(residents_[sm]), sm);
    }
    schedule_.dram_bytes = cache_.dram_bytes;
    return schedule_;
  }

 private:
  // Blocks start in the order of their index, wherever there is room first.
  void replace_finished(std::vector<Resident>& residents) {
    for (const auto& [runner, service] : residents) {
      if (!runner->is_done()) continue;
      schedule_.jobs += runner->jobs().done() + runner->jobs().empty();
      schedule_.empty_jobs += runner->jobs().empty();
      if (next_block_ < launch_.blocks()) runner->start(next_block_++);
    }
    std::erase_if(residents, [](const Resident& resident) { return resident.runner->is_done(); });
  }

  // Runs a round of one block, and returns how many cycles that takes.
  double step(std::vector<Resident>& residents) {
    auto& [runner, service] = *std::ranges::min_element(residents, {}, &Resident::service);
    const Counters before = runner->counters();
    runner->run_round(random_, kLongestTurn);
    const Counters after = runner->counters();
    const uint64_t instructions = after.instructions - before.instructions;
    const uint64_t flops = after.tensor_flops - before.tensor_flops;
    const uint64_t bytes = after.bytes_requested - before.bytes_requested;
    schedule_.instructions += instructions;
    schedule_.tensor_flops += flops;
    schedule_.bytes_requested += bytes;

    const double cycles = instructions / machine_.instructions_per_cycle +
                          flops / machine_.flops_per_cycle + bytes / machine_.bytes_per_cycle;
    service += cycles;
    schedule_.busy_cycles += cycles / machine_.multiprocessors;
    const double warps = (launch_.threads() + kLanes - 1) / kLanes;
    const double enough =
        std::min<double>(machine_.saturating_warps, warps * machine_.resident_blocks);
    return cycles * std::max(1.0, enough / (warps * residents.size()));
  }

  const Launch& launch_;
  const Machine& machine_;
  std::mt19937_64 random_;
  Cache cache_;
  std::vector<std::vector<Resident>> residents_;  // of each multiprocessor
  uint64_t next_block_ = 0;
  Schedule schedule_{};
};

}  // namespace

Schedule simulate(const Kernel& kernel, const Launch& launch, const Machine& machine) {
  return Simulation(kernel, launch, machine).run();
}

}  // namespace emulator
