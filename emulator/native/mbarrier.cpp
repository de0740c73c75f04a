// mbarrier objects. Their state lives in the block, and their eight bytes only in the race checks.

#include "decoder.h"

namespace emulator {
namespace {

constexpr uint32_t kCountLimit = 1 << 20;

// The low 32 bits of a generic address of shared memory are its address in that space.
Address take_object(Decoder& d, int operand) {
  d.take_one({"shared", "shared::cta", "shared::cluster"});
  d.take_one({"release", "acquire"});
  d.take_one({"cta", "cluster"});
  d.require(d.take("b64"));
  return d.address(operand);
}

Mbarrier& overwrite(Warp& w, int lane, uint32_t address) {
  const uint64_t opaque = ~uint64_t{};
  w.block->shared.write(w.access(Use::kWrite, lane), address, 8, &opaque);
  const int agent = kFirstMbarrier + w.block->mbarriers.size();
  const auto [entry, is_new] = w.block->mbarriers.try_emplace(address);
  if (is_new && agent >= kAgents) {
    fail(Check::kUnsupported, lane, "uses more than ", kAgents - kFirstMbarrier, " mbarriers");
  }
  if (is_new) entry->second.agent = agent;
  return entry->second;
}

Action initialise(Decoder& d) {
  return [object = take_object(d, 0), count = d.slot(1)](Warp& w) {
    for_each_lane(w.active, [&](int l) {
      const uint32_t expected = w.get(count, l);
      if (!expected || expected >= kCountLimit) {
        fail(Check::kUndefined, l, "gives an mbarrier a count of ", expected);
      }
      Mbarrier& barrier = overwrite(w, l, object.of(w, l));
      barrier.valid = true;
      barrier.expected = barrier.pending = expected;
      barrier.bytes = barrier.phase = 0;
      barrier.arriving = barrier.completed = {};
    });
  };
}

void arrive(Warp& w, int lane, Mbarrier& barrier, int count) {
  if (count > barrier.pending) {
    fail(Check::kUndefined, lane, "arrives at an mbarrier more often than its count of ",
         barrier.expected, " in one phase");
  }
  barrier.pending -= count;
  barrier.advance_if_complete();
  w.block->timeouts = 0;
}

Action arrive(Decoder& d) {
  const bool expects = d.take("expect_tx"), has_count = d.count() > 2;
  return
      [=, state = d.slot(0), object = take_object(d, 1), amount = d.slot(d.count() - 1)](Warp& w) {
        const Mbarrier* released = nullptr;
        for_each_lane(w.active, [&](int l) {
          Mbarrier& barrier = w.block->mbarrier(w, l, object.of(w, l));
          const uint32_t phase = barrier.phase;
          if (std::exchange(released, &barrier) != &barrier) w.view.release(barrier.arriving);
          if (expects) barrier.bytes += w.get(amount, l);
          arrive(w, l, barrier, has_count && !expects ? w.get(amount, l) : 1);
          w.registers[state].bits[l] = phase;
        });
      };
}

// The arrival stands for the lane's earlier cp.async copies, and for nothing else that it did.
Action arrive_after_copies(Decoder& d) {
  return [counts = d.take("noinc"), object = take_object(d, 0)](Warp& w) {
    for_each_lane(w.active, [&](int l) {
      Mbarrier& barrier = w.block->mbarrier(w, l, object.of(w, l));
      barrier.arriving.seen[w.view.agent(kCopies)] = w.copies.issued();
      arrive(w, l, barrier, counts);
    });
  };
}

// Blocks, so that a loop around it costs nothing and a deadlock shows. The scheduler lets it time
// out when nothing else can run, because a kernel may only be looking.
Action wait(Decoder& d) {
  d.take("parity");  // a state from `arrive` is the phase, so its low bit is the parity
  return [to = d.slot(0), object = take_object(d, 1), parity = d.slot(2)](Warp& w) {
    LaneMask passed = 0;
    const Mbarrier* barrier = nullptr;
    uint64_t address = 0;
    bool acquired = false;
    for_each_lane(w.active, [&](int l) {
      if (std::exchange(address, object.of(w, l)) != object.of(w, l) || !barrier) {
        barrier = &w.block->mbarrier(w, l, address);
        acquired = false;
      }
      if (!((barrier->phase ^ w.get(parity, l)) & 1)) return;
      passed |= 1u << l;
      if (!std::exchange(acquired, true)) w.view.acquire(barrier->completed);
    });
    if (!std::exchange(w.times_out, false) && !passed) {
      w.waits_for = barrier->pending ? "arrivals at an mbarrier"
                                     : "an mbarrier whose copies do not add up to its expect_tx";
      return;
    }
    w.set(to, [&](int l) { return passed >> l & 1; });
  };
}

}  // namespace

Action decode_mbarrier(Decoder& d) {
  if (d.is("cp") && d.take("mbarrier")) {
    d.require(d.take("async") && d.take("arrive"));
    return arrive_after_copies(d);
  }
  if (!d.is("mbarrier")) return {};
  if (d.take("init")) return initialise(d);
  if (d.take("arrive")) return arrive(d);
  if (d.take_one({"try_wait", "test_wait"}) >= 0) return wait(d);
  if (d.take("inval")) {
    return [object = take_object(d, 0)](Warp& w) {
      for_each_lane(w.active, [&](int l) { overwrite(w, l, object.of(w, l)).valid = false; });
    };
  }
  d.require(d.take("expect_tx"));
  d.take("relaxed");
  return [object = take_object(d, 0), bytes = d.slot(1)](Warp& w) {
    for_each_lane(w.active, [&](int l) {
      Mbarrier& barrier = w.block->mbarrier(w, l, object.of(w, l));
      barrier.bytes += w.get(bytes, l);
      barrier.advance_if_complete();
    });
  };
}

}  // namespace emulator
