// TMA: bulk loads, stores and reductions, of a run of bytes or of a box of a tensor.

#include "decoder.h"
#include "fragment.h"
#include "reduction.h"

namespace emulator {
namespace {

// Up to 16 bytes that lie together in both spaces. The rest of the 16 are outside the tensor.
struct Chunk {
  uint32_t shared;
  uint64_t global;
  int present;
};

struct Transfer {
  std::vector<Chunk> chunks;
  Type type;
  bool fills_with_nan = false;
};

Transfer run_of_bytes(int lane, uint32_t shared, uint64_t global, uint32_t size, Type type) {
  if (size % 16 || size >= 1 << 20) {
    fail(Check::kUndefined, lane, "copies ", size, " bytes, not a multiple of 16 below 2^20");
  }
  Transfer transfer{{}, type};
  for (uint32_t done = 0; done < size; done += 16) {
    transfer.chunks.push_back({shared + done, global + done, 16});
  }
  return transfer;
}

Transfer box_of_tensor(Warp& w, int lane, uint32_t shared, const std::vector<Term>& tensor,
                       bool loads) {
  const int rank = tensor.size() - 1;
  const TensorMap map = read_map(w, lane, w.get<uint64_t>(tensor[0].slot, lane), rank);
  const Type type = element_type(map);
  const int width = type.bytes();
  w.block->counters.note(loads ? kBoxLoad : kBoxStore, map.span());
  if (shared % 128) {
    fail(Check::kAccess, lane, "puts a box at offset ", shared - kSharedStart,
         " of shared memory, which is misaligned: it must be a multiple of 128");
  }
  int64_t corner[5];
  int rows = 1;
  for (int i = 0; i < rank; ++i) {
    corner[i] = w.get<int32_t>(tensor[1 + i].slot, lane);
    if (corner[i] < 0 && !loads) fail(Check::kUndefined, lane, "stores at a negative coordinate");
    if (i) rows *= map.box(i);
  }
  if (corner[0] * width % 16) {
    fail(Check::kAccess, lane, "starts a box at column ", corner[0],
         ", which is misaligned: it must be at a multiple of 16 bytes");
  }

  Transfer transfer{{}, type, bool(map.fills_with_nan)};
  for (int row = 0; row < rows; ++row) {
    uint64_t global = map.base;
    bool is_inside = true;
    for (int i = 1, rest = row; i < rank; rest /= map.box(i++)) {
      const uint64_t index = corner[i] + rest % map.box(i);
      is_inside &= index < map.size(i);
      global += index * map.stride(i);
    }
    for (int column = 0; column < map.box(0); column += 16 / width, shared += 16) {
      const int64_t start = (corner[0] + column) * width, left = map.size(0) * width - start;
      const int present = is_inside && start >= 0 ? std::clamp<int64_t>(left, 0, 16) : 0;
      transfer.chunks.push_back({swizzled(shared, map.span()), global + start, present});
    }
  }
  return transfer;
}

// Calls `body(offset, place, size)` for aligned pieces that cover the chunk's bytes in the tensor.
template <typename Body>
void for_each_piece(Warp& w, const Access& access, const Chunk& chunk, Body body) {
  for (int done = 0, size; done < chunk.present; done += size) {
    size = std::bit_floor(unsigned(chunk.present - done));
    body(done, w.block->global.access(access, chunk.global + done, size), size);
  }
}

void load(Warp& w, int lane, const Transfer& transfer, Mbarrier& barrier) {
  const Stamp stamp{barrier.last_copy = barrier.time, barrier.agent, uint8_t(lane)};
  const Access read{w.view, stamp, Use::kRead, w.line}, write{w.view, stamp, Use::kWrite, w.line};
  for (const Chunk& chunk : transfer.chunks) {
    uint8_t data[16];
    std::memset(data, transfer.fills_with_nan ? 0xff : 0, 16);
    for_each_piece(w, read, chunk,
                   [&](int at, uint8_t* from, int size) { std::memcpy(data + at, from, size); });
    w.block->shared.write(write, chunk.shared, 16, data);
  }
  barrier.bytes -= 16 * transfer.chunks.size();
  barrier.advance_if_complete();
  w.block->timeouts = 0;
}

void store(Warp& w, int lane, const Transfer& transfer, Reduction reduction) {
  const Use use = reduction == Reduction::kNone ? Use::kWrite : Use::kAtomic;
  const Access read = w.access(Use::kRead, lane, kBulkReads, w.bulk_reads.issue(1u << lane));
  const Access write = w.access(use, lane, kBulkWrites, w.bulk_writes.issue(1u << lane));
  const int width = transfer.type.bytes();
  for (const Chunk& chunk : transfer.chunks) {
    const uint8_t* const data = w.block->shared.read(read, chunk.shared, 16);
    for_each_piece(w, write, chunk, [&](int at, uint8_t* to, int size) {
      if (use == Use::kWrite) return void(std::memcpy(to, data + at, size));
      for (int i = 0; i < size; i += width) {
        uint64_t value = 0;
        std::memcpy(&value, data + at + i, width);
        reduce_into(to + i, reduction, transfer.type, value);
      }
    });
  }
}

// The lanes that store a box. If all give the same operands, ptxas issues one copy for the warp.
LaneMask storing_lanes(const Warp& w, Address shared, const std::vector<Term>& tensor) {
  const int first = w.first_lane();
  bool is_uniform = true;
  for_each_lane(w.active, [&](int l) {
    is_uniform &= shared.of(w, l) == shared.of(w, first);
    for (const Term& term : tensor) is_uniform &= w.get(term.slot, l) == w.get(term.slot, first);
  });
  return is_uniform ? 1u << first : w.active;
}

Action copy(Decoder& d) {
  const bool reduces = d.take("reduce"), is_tensor = d.take("tensor");
  const bool loads = d.take("mbarrier::complete_tx::bytes");
  const Reduction reduction = reduces ? take_reduction(d) : Reduction::kNone;
  const Type type = reduces && !is_tensor ? d.take_type() : Type{'b', 8};
  d.require(loads ? !reduces : d.take("bulk_group"));
  d.require(d.take("global") && d.take_one({"shared::cta", "shared::cluster"}) >= 0);
  d.take("tile"), d.take("noftz"), d.take("L2::cache_hint");
  const std::vector<Term> tensor = d.operand(loads).terms;
  d.require(int(tensor.size()) == 2 + d.take_one({"1d", "2d", "3d", "4d", "5d"}));
  return
      [=, shared = d.address(!loads), global = d.address(loads), size = is_tensor ? 0 : d.slot(2),
       barrier = d.address(loads ? 3 - is_tensor : 0)](Warp& w) {
        w.note_work();
        const bool stores_box = is_tensor && !loads && !reduces;
        for_each_lane(stores_box ? storing_lanes(w, shared, tensor) : w.active, [&](int l) {
          const Transfer transfer =
              is_tensor ? box_of_tensor(w, l, shared.of(w, l), tensor, loads)
                        : run_of_bytes(l, shared.of(w, l), global.of(w, l), w.get(size, l), type);
          if (loads) return load(w, l, transfer, w.block->mbarrier(w, l, barrier.of(w, l)));
          store(w, l, transfer, reduction);
        });
      };
}

}  // namespace

Action decode_bulk_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("bulk")) return {};
  d.require(d.take("async"));
  if (d.take("commit_group")) {
    return [](Warp& w) { w.bulk_reads.commit(w.active), w.bulk_writes.commit(w.active); };
  }
  if (!d.take("wait_group")) return copy(d);
  return [only_reads = d.take("read"), keep = d.constant(0)](Warp& w) {
    w.bulk_reads.wait(w.active, keep);
    if (!only_reads) w.bulk_writes.wait(w.active, keep);
    w.view.own[kBulkReads] = w.bulk_reads.completed();
    w.view.own[kBulkWrites] = w.bulk_writes.completed();
  };
}

}  // namespace emulator
