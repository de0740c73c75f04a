// mma.sync and wgmma, on f16 or bf16 with f32 accumulators.
//
// Both are built from one product of 16 x 16 by 16 x 8, on fragments (see fragment.h):
//
//   A: a0 a2     B, with n along the rows: b0 b1     C: c0 c1   even and odd columns of rows 0 to 7
//      a1 a3                                            c2 c3   and of rows 8 to 15
//
// Products are added in order of k, each rounded to f32. The hardware's order is not documented.

#include <charconv>

#include "decoder.h"
#include "fragment.h"
#include "numbers.h"

namespace emulator {
namespace {

typedef float Four __attribute__((vector_size(16)));
typedef float Eight __attribute__((vector_size(32)));  // a row of C: even columns, then odd ones

Eight join(const void* even, const void* odd) {
  Four low, high;
  std::memcpy(&low, even, sizeof low), std::memcpy(&high, odd, sizeof high);
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

struct Widened {
  float columns[2][kLanes];  // even, odd

  template <typename Half>
  void assign(const Lanes& fragment, float sign = 1) {
    for (int l = 0; l < kLanes; ++l) columns[0][l] = sign * Half::widen(fragment.bits[l]);
    for (int l = 0; l < kLanes; ++l) columns[1][l] = sign * Half::widen(fragment.bits[l] >> 16);
  }
  float at(int row, int column) const { return columns[column % 2][4 * row + column / 2]; }
  Eight row(int row) const { return join(&columns[0][4 * row], &columns[1][4 * row]); }
};

// Eight rows of D = A B + C. Here `b` has k along its rows. Without `c`, C is zero.
[[gnu::optimize("fp-contract=fast")]] void multiply(Warp& w, const Slot* d, const Widened* a,
                                                    const Widened* b, const Slot* c, int steps) {
  Eight sums[8];
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    sums[row] =
        c ? join(&w.registers[c[0]].bits[4 * row], &w.registers[c[1]].bits[4 * row]) : Eight{};
  }
  for (int step = 0; step < steps; ++step) {
    for (int k = 0; k < 8; ++k) {
      const Eight b_row = b[step].row(k);
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) sums[row] += a[2 * step].at(row, k) * b_row;
    }
  }
  uint32_t *const even = w.registers[d[0]].bits, *const odd = w.registers[d[1]].bits;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    const Four low = __builtin_shufflevector(sums[row], sums[row], 0, 1, 2, 3);
    const Four high = __builtin_shufflevector(sums[row], sums[row], 4, 5, 6, 7);
    std::memcpy(even + 4 * row, &low, sizeof low), std::memcpy(odd + 4 * row, &high, sizeof high);
  }
}

template <typename Half>
Action mma(Decoder& d) {
  const int steps = 1 + d.take_one({"m16n8k8", "m16n8k16"});
  d.require(steps && d.take("row") && d.take("col") && d.take("f32"));
  return [steps, to = d.slots(0, 4), a = d.slots(1, 2 * steps), b = d.slots(2, steps),
          c = d.slots(3, 4)](Warp& w) {
    if (!w.gathered()) return;
    Widened left[4], right[2];
    for (int i = 0; i < 2 * steps; ++i) left[i].assign<Half>(w.registers[a[i]]);
    for (int i = 0; i < steps; ++i) right[i].assign<Half>(transposed(w.registers[b[i]]));
    for (int half : {0, 1}) multiply(w, &to[2 * half], left + half, right, &c[2 * half], steps);
    w.block->counters.tensor_flops += 2 * 16 * 8 * 8 * steps;
  };
}

// A matrix of wgmma in shared memory. Its other axis, m or n, is called i here.
struct Descriptor {
  uint32_t start, leading, stride, span;
  bool is_k_major;

  Descriptor(uint64_t bits, bool transposes)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        span(bits >> 62 ? 256 >> (bits >> 62) : 16),
        is_k_major(!transposes) {
    if (bits >> 49 & 7)
      fail(Check::kUnsupported, kWholeWarp, "has a descriptor with a base offset");
  }

  // The fragment at [8 * i, 8 * k], as it lies: its rows run along the major axis.
  Lanes read(SharedMemory& shared, const Access& access, int i, int k) const {
    const int across = span / 16;
    const uint32_t offset = span == 16   ? i * stride + k * leading
                            : is_k_major ? i * stride + k * 16
                                         : i / across * leading + i % across * 16 + k * stride;
    Lanes fragment;
    for (int row = 0; row < 8; ++row) {
      const uint32_t address = swizzled(start + offset + row * span, span);
      std::memcpy(&fragment.bits[4 * row], shared.read(access, address, 16), 16);
    }
    return fragment;
  }
};

template <typename Half>
struct Wgmma {
  std::vector<Slot> accumulators, a;  // `a` is four fragments or one descriptor
  Slot b, accumulates;
  float a_sign, b_sign;
  bool transposes_a, transposes_b;

  // The four warps meet here and the last one does the work, so a wait by any covers all of it.
  void operator()(Warp& w) const {
    if (!w.gathered()) return;
    if (w.index / 4 * 4 + 4 > int(w.block->warps.size())) {
      fail(Check::kUndefined, kWholeWarp, "is not in a whole warpgroup of four warps");
    }
    if (!w.wgmma_fenced)
      fail(Check::kAsync, kWholeWarp, "starts a wgmma with no wgmma.fence before it");
    Warp* const group = &w.block->warps[w.index / 4 * 4];
    if (w.at_wgmma == Warp::kElsewhere) w.at_wgmma = Warp::kArrived;
    if (std::all_of(group, group + 4, [](Warp& x) { return x.at_wgmma == Warp::kArrived; })) {
      execute(group);
    }
    if (w.at_wgmma == Warp::kServed) {
      w.at_wgmma = Warp::kElsewhere;
    } else {
      w.waits_for = "the other warps of its warpgroup";
    }
  }

  void execute(Warp* group) const {
    Block& block = *group->block;
    const Stamp stamp{group->wgmmas.issued() + 1, uint8_t(kFirstWarpgroup + group->index / 4),
                      kWholeWarp};
    Viewpoint all{.clock = group->view.clock};  // every warp reads all of B
    Widened left[4][4];
    for (int i = 0; i < 4; ++i) {
      Warp& w = group[i];
      if (w.line != group->line || w.get<uint64_t>(b, 0) != group->get<uint64_t>(b, 0)) {
        fail(Check::kUndefined, kWholeWarp, "is in a warpgroup whose warps disagree on the wgmma");
      }
      all.clock.meet(w.view.clock);
      read_a(w, stamp, left[i]);
      const uint32_t time = w.wgmmas.issue(kAllLanes);
      for (const Slot slot : accumulators) w.claims[slot].accumulator = time;
      w.at_wgmma = Warp::kServed;
    }
    const Descriptor matrix(group->get<uint64_t>(b, 0), transposes_b);
    const Access access{all, stamp, Use::kRead, group->line};
    block.counters.note(transposes_b ? kNMajorB : kKMajorB, matrix.span);
    for (size_t n = 0; n < accumulators.size() / 4; ++n) {
      Widened right[2];
      for (int k : {0, 1}) {
        const Lanes fragment = matrix.read(block.shared, access, n, k);
        right[k].assign<Half>(matrix.is_k_major ? transposed(fragment) : fragment, b_sign);
      }
      for (int i = 0; i < 8; ++i) {
        Warp& w = group[i / 2];
        const Slot* const sums = &accumulators[4 * n + i % 2 * 2];
        multiply(w, sums, left[i / 2] + i % 2, right, w.get(accumulates, 0) ? sums : nullptr, 2);
      }
    }
    block.counters.tensor_flops += 2 * 64 * 16 * 2 * accumulators.size();
  }

  void read_a(Warp& w, Stamp stamp, Widened* left) const {
    for (int i = 0; i < 4; ++i) {
      if (a.size() == 4) {
        if (w.claims[a[i]].accumulator > w.wgmmas.completed()) {
          fail(Check::kAsync, kWholeWarp,
               "takes A from the accumulator of a wgmma before its wait");
        }
        w.claims[a[i]].input = stamp.time;
        left[i].assign<Half>(w.registers[a[i]], a_sign);
      } else {
        const Descriptor matrix(w.get<uint64_t>(a[0], 0), transposes_a);
        w.block->counters.note(transposes_a ? kMMajorA : kKMajorA, matrix.span);
        const Lanes fragment = matrix.read(w.block->shared, {w.view, stamp, Use::kRead, w.line},
                                           w.index % 4 * 2 + i % 2, i / 2);
        left[i].assign<Half>(matrix.is_k_major ? fragment : transposed(fragment), a_sign);
      }
    }
  }
};

template <typename Half>
Action wgmma(Decoder& d) {
  const std::string_view shape = d.take_starting("m64n");
  int columns = 0;
  std::from_chars(shape.data(), shape.data() + shape.size(), columns);
  d.require(shape.ends_with("k16") && columns % 8 == 0 && columns <= 256);
  const bool a_in_registers = d.operand(1).terms.size() > 1;
  return Wgmma<Half>{d.slots(0, columns / 2),
                     d.slots(1, a_in_registers ? 4 : 1),
                     d.slot(2),
                     d.slot(3),
                     float(d.constant(4)),
                     float(d.constant(5)),
                     !a_in_registers && d.constant(6),
                     d.constant(a_in_registers ? 6 : 7) != 0};
}

Action wait_for_wgmmas(int keep) {
  return [keep](Warp& w) {
    if (!w.gathered()) return;
    const bool was_busy = !w.wgmmas.idle();
    w.wgmmas.wait(kAllLanes, keep);
    uint32_t& seen = w.view.clock.seen[kFirstWarpgroup + w.index / 4];
    seen = std::max(seen, w.wgmmas.completed());
    if (was_busy && w.wgmmas.idle()) w.wgmma_fenced = false;
  };
}

}  // namespace

Action decode_tensor_core(Decoder& d) {
  if (!d.is("mma") && !d.is("wgmma")) return {};
  d.require(d.take("sync") && d.take("aligned"));
  if (d.is("wgmma")) {
    if (d.take("wait_group")) return wait_for_wgmmas(d.constant(0));
    if (d.take("fence")) return [](Warp& w) { w.wgmma_fenced |= w.gathered(); };
    if (d.take("commit_group")) {
      return [](Warp& w) {
        if (w.gathered()) w.wgmmas.commit(kAllLanes);
      };
    }
    d.require(d.take("mma_async"));
  }
  d.require(d.take("f32"));
  const bool is_bf16 = d.take("bf16");
  d.require(is_bf16 ? d.take("bf16") : d.take("f16") && d.take("f16"));
  if (d.is("mma")) return is_bf16 ? mma<Bf16>(d) : mma<F16>(d);
  return is_bf16 ? wgmma<Bf16>(d) : wgmma<F16>(d);
}

}  // namespace emulator
