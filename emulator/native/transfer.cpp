// Loads, stores, atomics, cp.async, ldmatrix and stmatrix.

#include "decoder.h"
#include "fragment.h"
#include "reduction.h"

namespace emulator {
namespace {

// Returns whether the access can synchronise with another block.
bool take_hints(Decoder& d) {
  d.take_one({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take("nc");
  while (!d.take_starting("L1::").empty() || !d.take_starting("L2::").empty()) continue;
  d.take_one({"cta", "gpu", "sys"});
  return d.take_one({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"}) > 0;
}

// The addresses of one instruction. All lanes of a generic access must be in the same space.
struct Places {
  Space space;
  int size;
  uint64_t addresses[kLanes];

  Places(Warp& w, Space declared, Address address, int bytes, LaneMask lanes)
      : space(declared), size(bytes) {
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = address.of(w, lane);
    if (space == Space::kGeneric) {
      space = Space(addresses[w.first_lane()] >> 56);
      if (space < Space::kShared || space > Space::kParameter) space = Space::kGlobal;
      for (uint64_t& each : addresses) each -= window(space);
    }
    if (space == Space::kShared && w.block->global.is_checked()) {
      w.block->counters.bank_conflicts += bank_conflicts(addresses, lanes, size);
    }
  }

  // For any access but a write to shared memory, which needs its data.
  uint8_t* reach(Warp& w, Use use, int lane) const {
    const uint64_t address = addresses[lane];
    if (space == Space::kGlobal) return w.block->global.access(w.access(use, lane), address, size);
    if (space == Space::kShared) return w.block->shared.update(w.access(use, lane), address, size);
    const bool is_local = space == Space::kLocal;
    const uint64_t limit = is_local ? w.local.size() / kLanes : w.block->parameters.size;
    if (address >= limit || address + size > limit || address % size) {
      fail(Check::kAccess, lane, verb(use), " ", size, " bytes at offset ", int64_t(address),
           " of ", limit, " bytes of ", is_local ? "local memory" : "parameters",
           ", which is outside them or misaligned");
    }
    if (is_local) return &w.local[lane * limit + address];
    if (use != Use::kRead) fail(Check::kAccess, lane, verb(use), " a parameter");
    return reinterpret_cast<uint8_t*>(w.block->parameters.start + address);
  }
};

// The register operand of a load, a store or an atomic.
struct Vector {
  Type type;
  std::vector<Term> terms;

  Vector(Decoder& d, int operand) : type(d.take_type()), terms(d.operand(operand).terms) {
    d.require(terms.size() == 1u << (1 + d.take_one({"v2", "v4", "v8"})) && bytes() <= 16);
  }
  int bytes() const { return type.bytes() * terms.size(); }

  void fill(Warp& w, int lane, const uint8_t* data) const {
    const int size = type.bytes();
    for (const Term& term : terms) {
      uint64_t value = 0;
      size == 4 ? std::memcpy(&value, data, 4) : std::memcpy(&value, data, size);
      if (type.kind == 's') value = extend(value, type.bits, true);
      w.registers[term.slot].bits[lane] = value;
      if (term.is_wide) w.registers[term.slot + 1].bits[lane] = value >> 32;
      data += size;
    }
  }
  // May write up to 8 bytes past the end.
  void spill(const Warp& w, int lane, uint8_t* data) const {
    for (const Term& term : terms) {
      const uint64_t value = w.get<uint64_t>(term.slot, lane);
      std::memcpy(data, &value, 8);
      data += type.bytes();
    }
  }
};

Action load(Decoder& d) {
  const Space space = d.take_space();
  const bool is_strong = take_hints(d);
  return [=, to = Vector(d, 0), from = d.address(1)](Warp& w) {
    const Places places(w, space, from, to.bytes(), w.active);
    if (is_strong) w.block->global.note_handover();
    for_each_lane(w.active, [&](int l) { to.fill(w, l, places.reach(w, Use::kRead, l)); });
  };
}

Action store(Decoder& d) {
  const Space space = d.take_space();
  const bool is_strong = take_hints(d);
  d.require(space != Space::kParameter);
  return [=, to = d.address(0), from = Vector(d, 1)](Warp& w) {
    const Places places(w, space, to, from.bytes(), w.active);
    const Use use = is_strong && places.space == Space::kGlobal ? Use::kAtomic : Use::kWrite;
    if (places.space == Space::kGlobal) w.note_work();
    for_each_lane(w.active, [&](int l) {
      uint8_t data[24];
      from.spill(w, l, data);
      if (places.space == Space::kShared) {
        w.block->shared.write(w.access(use, l), places.addresses[l], places.size, data);
      } else if (places.space == Space::kGlobal && w.block->allows_equal_stores) {
        std::memcpy(
            w.block->global.access(w.access(use, l), places.addresses[l], places.size, data), data,
            places.size);
      } else {
        std::memcpy(places.reach(w, use, l), data, places.size);
      }
    });
  };
}

Action atomic(Decoder& d) {
  const bool returns = d.is("atom"), swaps = d.take("cas");
  const Space space = d.take_space();
  const Reduction reduction = swaps ? Reduction::kExchange : take_reduction(d);
  const bool hands_over = d.take_one({"acquire", "release", "acq_rel"}) >= 0;
  take_hints(d);
  d.take("noftz");
  d.require(reduction != Reduction::kNone);
  const Vector values(d, returns + 1 + swaps), results = [&] {
    Vector same = values;
    same.terms = returns ? d.operand(0).terms : std::vector<Term>{};
    return same;
  }();
  return [=, at = d.address(returns), expected = d.slot(returns + 1)](Warp& w) {
    const Places places(w, space, at, values.bytes(), w.active);
    const Type type = values.type;
    if (places.space == Space::kGlobal) {
      if (returns && hands_over) w.block->global.note_handover();
      returns && !hands_over && type.is_integer() ? w.block->jobs.note_ticket(w.index)
                                                  : w.note_work();
    }
    for_each_lane(w.active, [&](int l) {
      uint8_t* place = places.reach(w, Use::kAtomic, l);
      uint8_t old[16];
      std::memcpy(old, place, places.size);
      const uint64_t wanted = w.get<uint64_t>(expected, l);
      if (!swaps || !std::memcmp(old, &wanted, type.bytes())) {
        for (const Term& term : values.terms) {
          reduce_into(place, reduction, type, w.get<uint64_t>(term.slot, l));
          place += type.bytes();
        }
      }
      results.fill(w, l, old);
    });
  };
}

void wait_for_copies(Warp& w, int keep) {
  w.copies.wait(w.active, keep);
  w.view.own[kCopies] = w.copies.completed();
}

Action copy_async(Decoder& d) {
  if (d.take("commit_group")) return [](Warp& w) { w.copies.commit(w.active); };
  if (d.take("wait_group")) return [keep = d.constant(0)](Warp& w) { wait_for_copies(w, keep); };
  if (d.take("wait_all")) return [](Warp& w) { w.copies.commit(w.active), wait_for_copies(w, 0); };
  const bool has_policy = d.take("L2::cache_hint");
  take_hints(d);
  d.require(d.take("global") && d.take_space() == Space::kShared);
  const uint32_t size = d.constant(2);
  d.require(size == 4 || size == 8 || size == 16);
  const int last = d.count() - 1 - has_policy;
  return [=, to = d.address(0), from = d.address(1), limit = d.term(last)](Warp& w) {
    const Places places(w, Space::kShared, to, size, w.active);
    const uint32_t time = w.copies.issue(w.active);
    w.note_work();
    for_each_lane(w.active, [&](int l) {
      const uint32_t given = w.get(limit.slot, l);
      const uint32_t present = limit.is_predicate ? (given ? 0 : size) : given;
      if (present > size) fail(Check::kUndefined, l, "reads ", present, " bytes to copy ", size);
      const uint64_t source = from.of(w, l);
      if (present && source % size) {
        fail(Check::kAccess, l, "reads ", size, " bytes at the misaligned address ", Hex{source});
      }
      uint8_t data[16] = {};
      const Access read = w.access(Use::kRead, l, kCopies, time);
      for (uint32_t done = 0, piece; done < present; done += piece) {
        piece = std::bit_floor(present - done);
        std::memcpy(data + done, w.block->global.access(read, source + done, piece), piece);
      }
      w.block->shared.write(w.access(Use::kWrite, l, kCopies, time), places.addresses[l], size,
                            data);
    });
  };
}

// Lane 8m + r gives the address of row r of matrix m.
Action move_matrices(Decoder& d) {
  const bool loads = d.is("ldmatrix"), transposes = d.take("trans");
  const Space space = d.take_space();
  const int count = 1 << std::max(d.take_one({"x1", "x2", "x4"}), 0);
  d.require(d.take("sync") && d.take("aligned") && d.take("m8n8") && d.take("b16"));
  return [=, slots = d.slots(!loads, count), rows = d.address(loads)](Warp& w) {
    if (!w.gathered()) return;
    const Places places(w, space, rows, 16, kAllLanes >> (kLanes - 8 * count));
    const Access access = w.access(loads ? Use::kRead : Use::kWrite, kWholeWarp);
    SharedMemory& shared = w.block->shared;
    for (int m = 0; m < count; ++m) {
      Lanes matrix;
      if (!loads) matrix = transposes ? transposed(w.registers[slots[m]]) : w.registers[slots[m]];
      for (int row = 0; row < 8; ++row) {
        const uint64_t address = places.addresses[8 * m + row];
        if (loads) std::memcpy(&matrix.bits[4 * row], shared.read(access, address, 16), 16);
        if (!loads) shared.write(access, address, 16, &matrix.bits[4 * row]);
      }
      if (loads) w.registers[slots[m]] = transposes ? transposed(matrix) : matrix;
    }
  };
}

}  // namespace

Action decode_transfer(Decoder& d) {
  if (d.is("ld")) return load(d);
  if (d.is("st")) return store(d);
  if (d.is("atom") || d.is("red")) return atomic(d);
  if (d.is("cp") && d.take("async")) return copy_async(d);
  if (d.is("ldmatrix") || d.is("stmatrix")) return move_matrices(d);
  if (d.is("movmatrix")) {
    for (const char* word : {"sync", "aligned", "m8n8", "trans", "b16"}) d.require(d.take(word));
    return [to = d.slot(0), from = d.slot(1)](Warp& w) {
      if (w.gathered()) w.registers[to] = transposed(w.registers[from]);
    };
  }
  if (d.is("prefetch")) {
    d.take_one({"L1", "L2", "tensormap"});
    d.take_space();
    take_hints(d);
    return [](Warp&) {};
  }
  return {};
}

}  // namespace emulator
