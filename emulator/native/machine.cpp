#include "machine.h"

namespace emulator {
namespace {

constexpr Lanes kLaneBits = [] {
  Lanes lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes.bits[lane] = 1u << lane;
  return lanes;
}();

}  // namespace

void Warp::assign_active(Slot slot, const Lanes& values) {
  Lanes merged;
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint32_t chosen = -uint32_t{(active & kLaneBits.bits[lane]) != 0};
    merged.bits[lane] = (values.bits[lane] & chosen) | (get(slot, lane) & ~chosen);
  }
  registers[slot] = merged;
}

LaneMask Warp::where(Slot predicate) const {
  LaneMask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes |= kLaneBits.bits[lane] & -(get(predicate, lane) & 1);
  }
  return lanes;
}

bool Warp::gathered(LaneMask members) {
  if (members & live & ~active) waits_for = "the other lanes of its warp";
  return !waits_for;
}

void Block::release_if_complete(NamedBarrier& barrier) {
  if (!barrier.arrived) return;
  const auto is_live = [](const Warp& warp) { return warp.live != 0; };
  const int running = std::count_if(warps.begin(), warps.end(), is_live);
  if (barrier.arrived < (barrier.expected ? barrier.expected : running)) return;
  for_each_lane(barrier.waiting, [&](int index) {
    warps[index].view.acquire(barrier.clock);
    tallies[index] = {barrier.votes, barrier.voters};
  });
  barrier = {};
  timeouts = 0;
}

Mbarrier& Block::mbarrier(const Warp& warp, int lane, uint32_t address) {
  shared.update(warp.access(Use::kAtomic, lane), address, 8);
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end() || !found->second.valid) {
    fail(Check::kUndefined, lane, "uses offset ", address - kSharedStart,
         " of shared memory as an mbarrier, and no mbarrier.init has made it one");
  }
  return found->second;
}

void Mbarrier::advance_if_complete() {
  if (pending || bytes) return;
  arriving.seen[agent] = time++;
  completed = arriving;
  pending = expected;
  ++phase;
}

}  // namespace emulator
