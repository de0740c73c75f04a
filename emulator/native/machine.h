// The state of a running block: its warps, their registers, and its barriers.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <type_traits>
#include <utility>

#include "global_memory.h"
#include "jobs.h"
#include "shared_memory.h"
#include "tensor_map.h"

namespace emulator {

// A slot holds 32 bits for each lane. A 64-bit register is two slots, low half first; a predicate
// is 0 or 1; a narrow register ignores its upper bits. Constants have slots too.
using Slot = uint32_t;
struct alignas(64) Lanes {
  uint32_t bits[kLanes];
};

// Global memory is the host's own. A generic address of any other space has that in its top byte.
enum class Space : uint8_t { kGlobal, kGeneric, kShared = 0x71, kLocal, kParameter };
constexpr uint64_t window(Space space) { return uint64_t(space) << 56; }

struct Block;

// Lanes of a warp that are at the same instruction.
struct Path {
  uint32_t pc;
  LaneMask lanes;
  const char* waits_for = nullptr;
};

struct WarpState {
  std::vector<Path> paths;
  LaneMask live = 0;
  Viewpoint view;
  Groups copies, bulk_reads, bulk_writes, wgmmas;
  bool at_barrier = false;
  enum { kElsewhere, kArrived, kServed } at_wgmma = kElsewhere;
  bool wgmma_fenced = false;
  bool times_out = false;  // its next wait on an mbarrier may return false
  int register_count = 0;  // for each thread, as setmaxnreg sees it
};

struct Warp : WarpState {
  Block* block;
  int index;
  std::vector<Lanes> registers;
  std::vector<uint8_t> local;  // [lane][byte]

  // For each slot, the latest wgmma that accumulates in it, and the latest that reads it.
  struct Claim {
    uint32_t accumulator, input;
  };
  std::vector<Claim> claims;

  // The instruction in progress. It sets `waits_for` to be tried again later.
  LaneMask active;
  uint32_t line;
  const char* waits_for;

  template <typename T = uint32_t>
  T get(Slot slot, int lane) const {
    const uint32_t low = registers[slot].bits[lane];
    if constexpr (sizeof(T) == 8) {
      return std::bit_cast<T>(uint64_t{registers[slot + 1].bits[lane]} << 32 | low);
    } else if constexpr (sizeof(T) == 4) {
      return std::bit_cast<T>(low);
    } else {
      return static_cast<T>(low);
    }
  }

  // Sets the active lanes to `value(lane)`, which is called for every lane and may read `slot`.
  template <typename Value>
  void set(Slot slot, Value value) {
    using T = decltype(value(0));
    Lanes low, high;
    for (int lane = 0; lane < kLanes; ++lane) {
      if constexpr (sizeof(T) == 8) {
        const uint64_t bits = std::bit_cast<uint64_t>(value(lane));
        low.bits[lane] = bits, high.bits[lane] = bits >> 32;
      } else if constexpr (sizeof(T) == 4) {
        low.bits[lane] = std::bit_cast<uint32_t>(value(lane));
      } else {
        low.bits[lane] = value(lane);
      }
    }
    assign(slot, low);
    if constexpr (sizeof(T) == 8) assign(slot + 1, high);
  }

  void assign(Slot slot, const Lanes& values) {
    if (active == kAllLanes) {
      registers[slot] = values;
    } else {
      assign_active(slot, values);
    }
  }
  void assign_active(Slot slot, const Lanes& values);

  LaneMask where(Slot predicate) const;
  int first_lane() const { return std::countr_zero(active); }
  Access access(Use use, int lane) const { return {view, view.now(lane), use, line}; }
  Access access(Use use, int lane, Queue queue, uint32_t time) const {
    return {view, {time, view.agent(queue), uint8_t(lane)}, use, line};
  }

  void note_work() const;

  // Whether all of `members` that have not exited are here. If not, it waits for them.
  bool gathered(LaneMask members = kAllLanes);
};

struct NamedBarrier {
  int arrived = 0, expected = 0;  // warps; 0 stands for all that have not exited
  int votes = 0, voters = 0;
  Clock clock;
  LaneMask waiting = 0;  // warps
};

struct Mbarrier {
  uint8_t agent;
  bool valid;
  int expected, pending;
  int64_t bytes;      // expected, less those that have arrived
  uint32_t phase;     // since its mbarrier.init
  uint32_t time = 1;  // stamps the copies of this phase; it runs on over a new init
  uint32_t last_copy = 0;
  Clock arriving, completed;

  void advance_if_complete();
};

// The uses of a swizzle. In the order of _LAYOUTS in device.py.
enum Layout { kKMajorA, kMMajorA, kKMajorB, kNMajorB, kBoxLoad, kBoxStore };

// Also in library.py.
struct Counters {
  uint64_t instructions, tensor_flops, bytes_requested, bytes_touched, bank_conflicts;
  uint64_t layouts;  // those met, which the PTX does not show: four bits for each, by span

  void note(Layout layout, uint32_t span) { layouts |= span / 16 << 4 * layout; }
};

struct Block {
  GlobalMemory global;
  SharedMemory shared;
  Span parameters;  // where the host has them
  Counters counters{};
  Jobs jobs{};

  std::vector<Warp> warps{};
  std::array<NamedBarrier, 16> barriers{};
  std::array<std::array<int, 2>, 32> tallies{};  // votes and voters at each warp's last barrier
  std::map<uint32_t, Mbarrier> mbarriers{};      // by address
  int spare_registers = 0;                       // for each lane, summed over warps
  MapChanges map_changes{};
  bool allows_equal_stores = false;

  // When nothing else can run, waits on mbarriers time out. This counts how often in a row.
  int timeouts = 0;

  void release_if_complete(NamedBarrier& barrier);
  Mbarrier& mbarrier(const Warp& warp, int lane, uint32_t address);
};

inline void Warp::note_work() const { block->jobs.note_work(index); }

}  // namespace emulator
