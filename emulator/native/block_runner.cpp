#include "block_runner.h"

namespace emulator {
namespace {

constexpr int kMostTimeouts = 64;

void merge_paths(Warp& w) {
  std::sort(w.paths.begin(), w.paths.end(), [](auto& a, auto& b) { return a.pc < b.pc; });
  for (size_t i = 1; i < w.paths.size(); ++i) {
    Path &earlier = w.paths[i - 1], &path = w.paths[i];
    if (earlier.pc == path.pc) path = {path.pc, path.lanes | std::exchange(earlier.lanes, 0)};
  }
  std::erase_if(w.paths, [](const Path& path) { return !path.lanes; });
}

}  // namespace

BlockRunner::BlockRunner(const Kernel& kernel, const Launch& launch, Cache* cache)
    : kernel_(kernel),
      launch_(launch),
      block_{GlobalMemory(launch.allocations, launch.allocation_count, cache),
             SharedMemory(launch.shared_bytes, launch.copies_need_fence, !cache),
             launch.parameters} {
  block_.allows_equal_stores = launch.allows_equal_stores;
  block_.warps.resize((launch.threads() + kLanes - 1) / kLanes);
  for (size_t i = 0; i < block_.warps.size(); ++i) create(block_.warps[i], i);
}

void BlockRunner::start(uint64_t index) {
  for (int axis = 0; axis < 3; index /= launch_.grid[axis++])
    index_[axis] = index % launch_.grid[axis];
  block_.global.begin_block();
  block_.shared.reset();
  block_.barriers = {};
  block_.mbarriers.clear();
  block_.map_changes.clear();
  block_.spare_registers = block_.timeouts = 0;
  block_.jobs = {};
  for (Warp& w : block_.warps) reset(w), running_.push_back(&w);
  instructions_at_start_ = block_.counters.instructions;
}

void BlockRunner::run_round(std::mt19937_64& random, int longest_turn) try {
  const uint64_t& executed = block_.counters.instructions;
  const uint64_t before = executed;
  std::shuffle(running_.begin(), running_.end(), random);
  for (Warp* w : running_) take_turn(*w, 1 + random() % longest_turn);
  std::erase_if(running_, [](const Warp* w) { return !w->live; });
  if (executed - instructions_at_start_ > launch_.instruction_limit) {
    fail(Check::kDeadlock, kWholeWarp, "is still running after the block's limit of ",
         launch_.instruction_limit, " instructions");
  }
  if (is_done()) check_loads_were_awaited();
  if (executed > before) return;
  if (++block_.timeouts > kMostTimeouts) report_deadlock();
  for (Warp* w : running_) w->times_out = true;
} catch (const Fault& fault) {
  const int first = current_->index * kLanes;
  const std::string who = fault.lane < kLanes ? text("thread ", first + fault.lane)
                                              : text("threads ", first, " to ", first + kLanes - 1);
  throw Failure{fault, text("block (", index_[0], ", ", index_[1], ", ", index_[2], "), ", who),
                current_->line};
}

Counters BlockRunner::counters() const {
  Counters counters = block_.counters;
  counters.bytes_requested = block_.global.bytes_requested;
  counters.bytes_touched = block_.global.bytes_touched;
  return counters;
}

void BlockRunner::create(Warp& w, int index) {
  w.block = &block_, w.index = index, w.active = kAllLanes;
  w.registers.resize(kernel_.slots + 1);  // any slot may be read as the low half of two
  std::memset(w.registers.data(), block_.global.is_checked() ? 0xff : 0,
              w.registers.size() * sizeof(Lanes));
  w.claims.resize(kernel_.slots);
  w.local.resize(launch_.local_bytes * kLanes);
  for (const auto [slot, value] : kernel_.constants) w.set(slot, [x = value](int) { return x; });
  for (uint32_t axis = 0, inner = 1; axis < 3; inner *= launch_.block[axis++]) {
    const uint32_t size = launch_.block[axis];
    w.set(kThreadIndex + axis, [&](int l) { return (index * kLanes + l) / inner % size; });
    w.set(kBlockShape + axis, [&](int) { return size; });
    w.set(kGridShape + axis, [&](int) { return launch_.grid[axis]; });
  }
  w.set(kLaneIndex, [](int l) { return l; });
  w.set(kWarpIndex, [&](int) { return index; });
  w.set(kLowerLanes, [](int l) { return (1u << l) - 1; });
}

void BlockRunner::reset(Warp& w) {
  if (w.wgmmas.issued()) std::fill(w.claims.begin(), w.claims.end(), Warp::Claim{});
  std::fill(w.local.begin(), w.local.end(), 0xff);
  static_cast<WarpState&>(w) = {};
  w.view.warp = w.index;
  w.register_count = launch_.registers;
  w.live = w.active = kAllLanes >> std::max(0, (w.index + 1) * kLanes - launch_.threads());
  w.paths = {{0, w.live}};
  for (int axis = 0; axis < 3; ++axis) w.set(kBlockIndex + axis, [&](int) { return index_[axis]; });
}

void BlockRunner::take_turn(Warp& w, int budget) {
  current_ = &w;
  for (Path& path : w.paths) path.waits_for = nullptr;
  while (budget > 0) {
    const auto is_ready = [](const Path& path) { return !path.waits_for; };
    const auto path = std::find_if(w.paths.begin(), w.paths.end(), is_ready);
    if (path == w.paths.end()) return;
    const int executed = advance(w, *path, w.paths.size() == 1 ? budget : 1);
    block_.counters.instructions += executed;
    budget -= executed;
    merge_paths(w);
    if (!w.live) retire(w);
  }
}

// Runs `path` until it waits, splits or exits. Returns the number of instructions.
int BlockRunner::advance(Warp& w, Path& path, int budget) {
  w.waits_for = nullptr;
  for (int executed = 0; executed < budget; ++executed) {
    const Instruction& instruction = kernel_.instructions[path.pc];
    LaneMask active = path.lanes;
    if (instruction.is_guarded)
      active &= w.where(instruction.guard) ^ -LaneMask{instruction.guard_is_negated};
    w.active = active, w.line = instruction.line;
    launch_.reached[path.pc] |= active != 0;
    ++launch_.issued[path.pc];
    if (!active) {
      ++path.pc;
    } else if (instruction.kind < Instruction::kBranch) {
      if (!w.wgmmas.idle()) check_claims(w, path.pc);
      instruction.action(w);
      if ((path.waits_for = w.waits_for)) return --launch_.issued[path.pc], executed;
      ++path.pc;
    } else if (instruction.kind == Instruction::kBranch && active == path.lanes) {
      path.pc = instruction.target;
    } else {
      path.lanes &= ~active;
      ++path.pc;
      if (instruction.kind == Instruction::kExit) w.live &= ~active;
      if (instruction.kind == Instruction::kBranch) w.paths.push_back({instruction.target, active});
      return executed + 1;
    }
  }
  return budget;
}

// Compilers copy accumulators that are in flight, and ptxas removes the copies. So a move is not
// a use: its destination is in flight too.
void BlockRunner::check_claims(Warp& w, uint32_t pc) const {
  const Instruction::Kind kind = kernel_.instructions[pc].kind;
  const std::vector<Operand>& operands = kernel_.operands[pc];
  const uint32_t completed = w.wgmmas.completed();
  if (kind == Instruction::kWgmma) return;
  if (kind == Instruction::kMove) {
    const uint32_t time = w.claims[operands[1].terms[0].slot].accumulator;
    if (time > completed) return void(w.claims[operands[0].terms[0].slot].accumulator = time);
  }
  for (const Operand& operand : operands) {
    for (const Term& term : operand.terms) {
      const auto [accumulator, input] = w.claims[term.slot];
      if (accumulator > completed) {
        fail(Check::kAsync, w.first_lane(), "uses the accumulator of a wgmma before its wait");
      }
      if (input > completed && &operand == &operands[0] && !operand.is_address) {
        fail(Check::kAsync, w.first_lane(), "overwrites the A operand of a wgmma before its wait");
      }
    }
  }
}

void BlockRunner::retire(Warp& w) {
  if (!w.bulk_reads.idle()) {
    fail(Check::kAsync, kWholeWarp, "exits with no wait for a bulk copy that reads shared memory");
  }
  for (NamedBarrier& barrier : block_.barriers) block_.release_if_complete(barrier);
  block_.timeouts = 0;
}

void BlockRunner::check_loads_were_awaited() const {
  for (const auto& [address, barrier] : block_.mbarriers) {
    const auto saw_it = [&, &b = barrier](const Warp& w) {
      return w.view.clock.seen[b.agent] >= b.last_copy;
    };
    if (std::none_of(block_.warps.begin(), block_.warps.end(), saw_it)) {
      fail(Check::kAsync, kWholeWarp, "is the last to exit, and nobody waited for a bulk copy on ",
           "the mbarrier at offset ", address - kSharedStart);
    }
  }
}

void BlockRunner::report_deadlock() {
  std::string all;
  for (Warp& w : block_.warps) {
    for (const Path& path : w.paths) {
      current_ = &w;
      w.line = kernel_.instructions[path.pc].line;
      all += text("\n  warp ", w.index, ", lanes ", Hex{path.lanes}, ", waits at line ", w.line,
                  " for ", path.waits_for);
    }
  }
  fail(Check::kDeadlock, std::countr_zero(current_->paths.back().lanes), "is in a deadlock:", all);
}

}  // namespace emulator
