// What the lanes of a warp, or the warps of a block, do together.

#include "decoder.h"
#include "reduction.h"

namespace emulator {
namespace {

// Waits for the lanes that the active ones name in `members`.
bool gathered(Warp& w, Slot members) {
  LaneMask named = 0;
  for_each_lane(w.active, [&](int l) {
    if (!(w.get(members, l) >> l & 1)) fail(Check::kUndefined, l, "is not in its own member mask");
    named |= w.get(members, l);
  });
  return w.gathered(named);
}

LaneMask true_lanes(const Warp& w, const Term& predicate) {
  return w.active & (predicate.is_negated ? ~w.where(predicate.slot) : w.where(predicate.slot));
}

Action shuffle(Decoder& d) {
  enum { kUp, kDown, kButterfly, kIndex };
  const int mode = d.take_one({"up", "down", "bfly", "idx"});
  d.require(mode >= 0 && d.take("sync") && d.take("b32"));
  return [mode, to = d.operand(0).terms, value = d.slot(1), b = d.slot(2), c = d.slot(3),
          members = d.slot(4)](Warp& w) {
    if (!gathered(w, members)) return;
    Lanes result, in_range;
    for (int l = 0; l < kLanes; ++l) {
      const int step = w.get(b, l) & 31, segment = w.get(c, l) >> 8 & 31;
      const int first = l & segment, bound = first | (w.get(c, l) & 31 & ~segment);
      int source = mode == kUp          ? l - step
                   : mode == kDown      ? l + step
                   : mode == kButterfly ? l ^ step
                                        : first | (step & ~segment);
      in_range.bits[l] = mode == kUp ? source >= bound : source <= bound;
      if (!in_range.bits[l]) source = l;
      result.bits[l] = w.active >> source & 1 ? w.get(value, source) : ~0u;  // undefined: NaN
    }
    w.assign(to[0].slot, result);
    if (to.size() > 1) w.assign(to[1].slot, in_range);
  };
}

Action vote(Decoder& d) {
  enum { kAll, kAny, kUniform, kBallot };
  const int mode = d.take_one({"all", "any", "uni", "ballot"});
  d.require(mode >= 0 && d.take("sync") && d.take(mode == kBallot ? "b32" : "pred"));
  return [mode, to = d.slot(0), predicate = d.term(1), members = d.slot(2)](Warp& w) {
    if (!gathered(w, members)) return;
    const LaneMask ayes = true_lanes(w, predicate);
    w.set(to, [&](int l) -> uint32_t {
      const LaneMask voters = w.get(members, l) & w.active, votes = ayes & voters;
      if (mode == kBallot) return votes;
      return mode == kAny ? votes != 0 : votes == voters || (mode == kUniform && !votes);
    });
  };
}

Action reduce_lanes(Decoder& d) {
  const Reduction reduction = take_reduction(d);
  const Type type = d.take_type();
  d.require(d.take("sync") && reduction != Reduction::kNone && type.is_integer());
  return [=, to = d.slot(0), value = d.slot(1), members = d.slot(2)](Warp& w) {
    if (!gathered(w, members)) return;
    LaneMask reduced = 0;
    uint32_t total = 0;
    w.set(to, [&](int lane) {
      const LaneMask group = w.get(members, lane) & w.active;
      if (group && group != std::exchange(reduced, group)) {
        total = w.get(value, std::countr_zero(group));
        for_each_lane(group & (group - 1),
                      [&](int l) { total = reduce(reduction, type, total, w.get(value, l)); });
      }
      return total;
    });
  };
}

Action elect(Decoder& d) {
  d.require(d.take("sync"));
  return [to = d.slots(0, 2), members = d.slot(1)](Warp& w) {
    if (!gathered(w, members)) return;
    const auto leader = [&](int l) { return std::countr_zero(w.get(members, l) & w.active); };
    w.set(to[1], [&](int l) { return leader(l) == l; });
    w.set(to[0], leader);
  };
}

NamedBarrier& named_barrier(Warp& w, Slot name) {
  const uint32_t id = w.get(name, w.first_lane());
  if (id >= 16) fail(Check::kUndefined, kWholeWarp, "names barrier ", id, ", and there are 16");
  return w.block->barriers[id];
}

void arrive(Warp& w, NamedBarrier& barrier, uint32_t threads, bool waits) {
  if (threads % kLanes) {
    fail(Check::kUndefined, kWholeWarp, "counts ", threads, " threads, not a multiple of 32");
  }
  const int all = w.block->warps.size(), expected = threads / kLanes;
  if (barrier.arrived &&
      (expected ? expected : all) != (barrier.expected ? barrier.expected : all)) {
    fail(Check::kUndefined, kWholeWarp, "expects ", threads,
         " threads at a barrier where others expect ", barrier.expected * kLanes);
  }
  barrier.expected = expected;
  ++barrier.arrived;
  barrier.waiting |= LaneMask{waits} << w.index;
  w.view.release(barrier.clock);
  w.block->release_if_complete(barrier);
}

Action barrier(Decoder& d) {
  if (d.take("warp")) {
    d.require(d.take("sync"));
    return [members = d.slot(0)](Warp& w) {
      if (gathered(w, members)) w.view.sync_lanes();
    };
  }
  d.take("cta"), d.take("aligned");
  const int kind = d.take_one({"arrive", "sync", "red"});
  const bool waits = kind > 0, reduces = kind == 2;
  const int tally = reduces ? d.take_one({"popc", "and", "or"}) : 0;
  d.require(kind >= 0 && tally >= 0 && (!reduces || d.take(tally ? "pred" : "u32")));
  const bool is_counted = d.count() == 2 + 2 * reduces;
  return [=, to = d.slot(0), name = d.slot(reduces), count = d.slot(reduces + is_counted),
          predicate = d.term(d.count() - 1)](Warp& w) {
    if (!w.gathered()) return;
    NamedBarrier& barrier = named_barrier(w, name);
    if (!w.at_barrier) {
      if (reduces) barrier.votes += std::popcount(true_lanes(w, predicate));
      barrier.voters += std::popcount(w.active);
      arrive(w, barrier, is_counted ? w.get(count, w.first_lane()) : 0, waits);
    }
    w.at_barrier = barrier.waiting >> w.index & 1;
    if (w.at_barrier) {
      w.waits_for = "a barrier";
    } else if (reduces) {
      const auto [votes, voters] = w.block->tallies[w.index];
      const int result = tally == 0 ? votes : tally == 1 ? votes == voters : votes > 0;
      w.set(to, [&](int) { return result; });
    }
  };
}

// Memory is sequentially consistent here, so a fence only tells the checks what it permits.
Action fence(Decoder& d) {
  if (d.take("proxy")) {
    d.require(d.take("async"));
    if (d.take("global")) return [](Warp&) {};
    d.take_one({"shared::cta", "shared::cluster"});
    return [](Warp& w) { w.view.fence_proxy(); };
  }
  d.take("mbarrier_init");
  d.take_one({"sc", "acq_rel", "acquire", "release"});
  if (d.take_one({"cta", "cluster", "gpu", "gl", "sys"}) < 2) return [](Warp&) {};
  return [](Warp& w) { w.block->global.note_handover(); };
}

Action set_register_count(Decoder& d) {
  const bool grows = d.take_one({"inc", "dec"}) == 0;
  d.require(d.take("sync") && d.take("aligned") && d.take("u32"));
  return [grows, count = int(d.constant(0))](Warp& w) {
    if (!w.gathered()) return;
    const int more = count - w.register_count;
    if (count < 24 || count > 256 || count % 8 || (grows ? more < 0 : more > 0)) {
      fail(Check::kUndefined, kWholeWarp, "cannot ", grows ? "grow" : "shrink", " from ",
           w.register_count, " registers to ", count);
    }
    if (more > w.block->spare_registers) {
      w.waits_for = "registers that no other warp gives up";
      return;
    }
    w.block->spare_registers -= more;
    w.register_count = count;
  };
}

// The only call is the one that a failed assertion makes.
Action assertion(Decoder& d) {
  d.take("uni");
  return [arguments = d.slots(1, 5)](Warp& w) {
    const int lane = w.first_lane();
    const auto string = [&](Slot slot) {
      std::string result;
      uint64_t address = w.get<uint64_t>(slot, lane);
      while (const char c = *w.block->global.peek(lane, address++, 1)) result += c;
      return result;
    };
    fail(Check::kAssertion, lane, "fails an assertion at ", string(arguments[1]), ":",
         w.get(arguments[2], lane), ": ", string(arguments[0]));
  };
}

}  // namespace

Action decode_collective(Decoder& d) {
  if (d.is("shfl")) return shuffle(d);
  if (d.is("vote")) return vote(d);
  if (d.is("redux")) return reduce_lanes(d);
  if (d.is("elect")) return elect(d);
  if (d.is("bar") || d.is("barrier")) return barrier(d);
  if (d.is("fence") || d.is("membar")) return fence(d);
  if (d.is("setmaxnreg")) return set_register_count(d);
  // A launch ends before the next begins, so there is nothing to wait for or to let start.
  if (d.is("griddepcontrol") && d.take_one({"wait", "launch_dependents"}) >= 0) return [](Warp&) {};
  if (d.is("call")) return assertion(d);
  if (d.is("trap")) return [](Warp& w) { fail(Check::kAssertion, w.first_lane(), "traps"); };
  if (d.is("activemask") && d.take("b32")) {
    return [to = d.slot(0)](Warp& w) { w.set(to, [&](int) { return w.active; }); };
  }
  return {};
}

}  // namespace emulator
