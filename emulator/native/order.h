// Which accesses happen before which, by vector clocks. A race is found whatever order the warps
// happened to run in.
//
// An agent is anything that touches memory on a timeline of its own: a warp, each of its queues of
// asynchronous copies, a warpgroup's tensor cores, and the copies that report to one mbarrier. Data
// moves when an operation is issued. Its stamp is what makes it asynchronous: nobody's clock covers
// that stamp before the matching wait.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "fault.h"

namespace emulator {

using LaneMask = uint32_t;  // one bit for each lane
constexpr int kLanes = 32;
constexpr LaneMask kAllLanes = ~0u;

template <typename Body>
inline void for_each_lane(LaneMask lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// Warp w is agents 4w to 4w + 3.
enum Queue { kThreads, kCopies, kBulkReads, kBulkWrites, kQueues };
constexpr int kFirstWarpgroup = 32 * kQueues;
constexpr int kFirstMbarrier = kFirstWarpgroup + 8;
constexpr int kAgents = 256;

constexpr int kSeveralLanes = kWholeWarp + 1;  // each for itself, unlike those of an ldmatrix

struct Stamp {
  uint32_t time;  // from 1
  uint8_t agent;
  uint8_t lane;

  bool is_async() const { return agent >= kFirstWarpgroup || agent % kQueues != kThreads; }
  bool in_async_proxy() const { return agent >= kFirstWarpgroup || agent % kQueues >= kBulkReads; }
  std::string describe() const;
};

inline std::string Stamp::describe() const {
  if (agent >= kFirstMbarrier) return "a bulk copy";
  if (agent >= kFirstWarpgroup) return text("a wgmma of warpgroup ", agent - kFirstWarpgroup);
  const char* const kinds[] = {"", "a cp.async of ", "a bulk copy of ", "a bulk copy of "};
  const int warp = agent / kQueues;
  return kinds[agent % kQueues] +
         (lane < kLanes ? text("thread ", warp * kLanes + lane) : text("warp ", warp));
}

struct Clock {
  std::array<uint32_t, kAgents> seen{};    // each agent's accesses up to this time are over
  std::array<uint32_t, kAgents> fenced{};  // and up to this one, a proxy fence came after them

  void join(const Clock& other) {
    for (int i = 0; i < kAgents; ++i) seen[i] = std::max(seen[i], other.seen[i]);
    for (int i = 0; i < kAgents; ++i) fenced[i] = std::max(fenced[i], other.fenced[i]);
  }
  void meet(const Clock& other) {
    for (int i = 0; i < kAgents; ++i) seen[i] = std::min(seen[i], other.seen[i]);
    for (int i = 0; i < kAgents; ++i) fenced[i] = std::min(fenced[i], other.fenced[i]);
  }
};

// What one warp may rely on.
struct Viewpoint {
  int warp = -1;
  Clock clock;                           // holds for all its lanes
  std::array<uint32_t, kQueues> own{1};  // holds for each lane's own accesses

  uint8_t agent(Queue queue) const { return warp * kQueues + queue; }
  Stamp now(int lane) const { return {own[kThreads], agent(kThreads), uint8_t(lane)}; }

  bool follows(Stamp earlier, int lane) const {
    if (earlier.time <= clock.seen[earlier.agent]) return true;
    return earlier.agent / kQueues == warp && earlier.time <= own[earlier.agent % kQueues] &&
           (earlier.lane == lane || earlier.lane == kWholeWarp);
  }

  void release(Clock& into) {
    into.join(clock);
    publish(into.seen);
  }
  void acquire(const Clock& from) { clock.join(from); }
  void sync_lanes() { publish(clock.seen); }
  void fence_proxy() {
    for (int i = 0; i < kAgents; ++i) clock.fenced[i] = std::max(clock.fenced[i], clock.seen[i]);
    publish(clock.fenced);
  }

 private:
  void publish(std::array<uint32_t, kAgents>& times) {
    for (int queue = 0; queue < kQueues; ++queue) {
      times[warp * kQueues + queue] = std::max(times[warp * kQueues + queue], own[queue]);
    }
    ++own[kThreads];
  }
};

// The commit_group and wait_group of one queue. Each lane counts its own groups.
class Groups {
 public:
  uint32_t issue(LaneMask lanes) {
    pending_.push_back({++issued_, lanes});
    return issued_;
  }
  void commit(LaneMask lanes) { commits_.push_back({issued_, lanes}); }

  // Completes all but the `keep` latest groups of `lanes`.
  void wait(LaneMask lanes, int keep) {
    std::array<int, kLanes> later{};
    for (auto commit = commits_.rbegin(); commit != commits_.rend(); ++commit) {
      LaneMask done = 0;
      for_each_lane(commit->lanes & lanes,
                    [&](int l) { done |= LaneMask{later[l]++ >= keep} << l; });
      commit->lanes &= ~done;
      for (Event& operation : pending_) {
        if (operation.time <= commit->time) operation.lanes &= ~done;
      }
    }
    const auto is_over = [](Event event) { return !event.lanes; };
    std::erase_if(commits_, is_over);
    std::erase_if(pending_, is_over);
  }

  bool idle() const { return pending_.empty(); }
  uint32_t issued() const { return issued_; }
  uint32_t completed() const { return idle() ? issued_ : pending_.front().time - 1; }

 private:
  struct Event {
    uint32_t time;
    LaneMask lanes;
  };
  uint32_t issued_ = 0;
  std::vector<Event> pending_, commits_;
};

enum class Use : uint8_t { kRead, kWrite, kAtomic };

// One access, by whom and when.
struct Access {
  const Viewpoint& view;
  Stamp stamp;
  Use use;
  uint32_t line;  // of the PTX
};

inline const char* verb(Use use) {
  return use == Use::kRead ? "reads" : use == Use::kWrite ? "writes" : "atomically updates";
}

}  // namespace emulator
