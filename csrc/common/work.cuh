// How a block finds its work from the offsets alone, with no table and no earlier launch.
//
// A numbering gives every slot a first tile number. It depends only on the slot's index and offset,
// never falls from one slot to the next, and leaves each slot enough numbers for its tiles. So the
// host can size a grid from shapes, and a block can search for the slot that owns its number. A
// block whose number is left over exits.
#pragma once

#include "common/range.cuh"

namespace packattn {

// Numbers tiles of `kTile` rows in every slot, where a token has `rows_per_token` rows. Each slot
// wastes at most one number.
template <int kTile>
struct EverySlot {
  int rows_per_token;

  __host__ PACKATTN_DEVICE int operator()(int offset, int slot) const {
    return static_cast<uint32_t>(offset * rows_per_token) / kTile + slot;
  }
};

// Leaves enough tiles of `kTile` tokens only to slots of at least `kLong` tokens, so that a pack of
// many short documents starts few blocks.
template <int kTile, int kLong>
struct LongSlots {
  __host__ PACKATTN_DEVICE int operator()(uint32_t offset, int /*slot*/) const {
    return offset / kTile + offset / kLong;
  }
};

// One block for each tile number and key head. Up to four neighbouring heads run side by side: that
// reads whole kilobytes of a token at a time, yet leaves a long document's keys in L2 between
// tiles.
struct Grid {
  Divisor tiles;
  int side_by_side_log2;
  int64_t blocks;

  template <typename Numbering>
  Grid(const Problem& problem, Numbering numbering)
      : tiles(numbering(problem.tokens, problem.slots) + 1),
        side_by_side_log2(problem.kv_heads % 4 == 0 ? 2 : problem.kv_heads % 2 == 0),
        blocks(int64_t{tiles.value} * problem.kv_heads) {}

  PACKATTN_DEVICE int tile_number(int block) const { return (block >> side_by_side_log2) % tiles; }

  PACKATTN_DEVICE int kv_head(int block) const {
    const int first = (block >> side_by_side_log2) / tiles << side_by_side_log2;
    return first + (block & ((1 << side_by_side_log2) - 1));
  }
};

// A document and the padding after it. The tokens past the last offset form one more slot, with an
// empty document. Whatever the offsets hold, a slot lies inside the pack and its document in one
// row.
struct Slot {
  int offset;    // the first token, in the flattened pack
  int length;    // tokens of the document
  int capacity;  // tokens of the document and its padding
};

PACKATTN_DEVICE int read_offset(const Problem& problem, int index) {
  return clamp(__ldg(problem.offsets + index), 0, problem.tokens);
}

PACKATTN_DEVICE Slot read_slot(const Problem& problem, int index) {
  const int offset = read_offset(problem, index);
  if (index == problem.slots) return {offset, 0, problem.tokens - offset};
  const int capacity = max(read_offset(problem, index + 1) - offset, 0);
  const int used = problem.used ? __ldg(problem.used + index) : capacity;
  const int rest_of_row = problem.row_length.value - offset % problem.row_length;
  return {offset, clamp(used, 0, min(capacity, rest_of_row)), capacity};
}

struct Work {
  Slot slot;
  int tile;  // counted from the start of the slot; may lie past its end
};

// Called by whole warps. Each round probes 32 slots, so 1,000 documents take two dependent loads,
// which hit L1 after the first block on a multiprocessor because tiles are copied around it.
template <typename Numbering>
PACKATTN_DEVICE Work find_work(const Problem& problem, Numbering numbering, int tile_number) {
  int index = 0;
  for (int step = 1 << (31 - __clz(problem.slots | 1)) / 5 * 5; step > 0; step >>= 5) {
    const int probe = index + ptx::lane() * step;
    const bool reached =
        probe <= problem.slots && numbering(read_offset(problem, probe), probe) <= tile_number;
    index += max(__popc(ptx::ballot(reached)) - 1, 0) * step;
  }
  const Slot slot = read_slot(problem, index);
  const int tile = tile_number - numbering(slot.offset, index);
  const bool is_owned = tile >= 0;  // unless the first offset is not 0
  return {{ptx::uniform(slot.offset), ptx::uniform(is_owned ? slot.length : 0),
           ptx::uniform(is_owned ? slot.capacity : 0)},
          ptx::uniform(max(tile, 0))};
}

}  // namespace packattn
