#include "global_memory.h"

#include <cstring>

namespace emulator {
namespace {

constexpr int kRead = int(Use::kRead), kWrite = int(Use::kWrite), kAtomic = int(Use::kAtomic);

}  // namespace

GlobalMemory::GlobalMemory(const Span* spans, int count, Cache* cache) : cache_(cache) {
  for (int i = 0; i < count; ++i) allocations_.push_back({spans[i], lines(spans, i), nullptr});
}

uint32_t GlobalMemory::lines(const Span* spans, int count) {
  uint32_t total = 0;
  for (int i = 0; i < count; ++i) total += spans[i].size / kLine + 1;
  return total;
}

void GlobalMemory::begin_block() {
  ++block_;
  handed_over_ = false;
}

GlobalMemory::Allocation& GlobalMemory::find(int lane, Use use, uint64_t address, int size) {
  if (recent_ && recent_->holds(address, size)) return *recent_;
  const auto distance = [&](const Span& span) {
    return address < span.start
               ? span.start - address
               : std::max(address, span.start + span.size) - span.start - span.size;
  };
  const Span* nearest = nullptr;
  for (Allocation& allocation : allocations_) {
    if (allocation.holds(address, size)) return *(recent_ = &allocation);
    if (!nearest || distance(allocation) < distance(*nearest)) nearest = &allocation;
  }
  fail(Check::kAccess, lane, verb(use), " ", size, " bytes at ", Hex{address},
       ", outside every allocation",
       nearest ? text(": offset ", int64_t(address - nearest->start),
                      " from the nearest, which has ", nearest->size, " bytes")
               : "");
}

const uint8_t* GlobalMemory::peek(int lane, uint64_t address, int size) {
  find(lane, Use::kRead, address, size);
  return reinterpret_cast<const uint8_t*>(address);
}

uint8_t* GlobalMemory::access(const Access& access, uint64_t address, int size,
                              const void* stored) {
  const auto& [view, stamp, use, line] = access;
  Allocation& allocation = find(stamp.lane, use, address, size);
  if (address & (size - 1)) {
    fail(Check::kAccess, stamp.lane, verb(use), " ", size, " bytes at the misaligned address ",
         Hex{address});
  }
  bytes_requested += size;
  if (cache_) {  // on a GPU an allocation starts a line
    const uint64_t offset = address - allocation.start;
    cache_->access(allocation.first_line + offset / kLine, offset % kLine / kSector, use);
    return reinterpret_cast<uint8_t*>(address);
  }
  if (!allocation.sectors) {
    void* const zeros = std::calloc(allocation.size / kSector + 2, sizeof(Sector));
    if (!zeros) fail(Check::kUnsupported, stamp.lane, "the host has no memory for the checks");
    allocation.sectors.reset(static_cast<Sector*>(zeros));
  }
  Sector& sector = allocation.sectors[address / kSector - allocation.start / kSector];
  auto &mine = sector.by_this_block, &theirs = sector.by_earlier_blocks;
  if (sector.block != block_) {
    for (int i : {kRead, kWrite, kAtomic}) theirs[i] |= mine[i], mine[i] = 0;
    sector.block = block_;
    sector.write = sector.async_read = {};
  }
  const uint32_t bytes = ((1u << size) - 1) << address % kSector;
  const bool repeats = stored && !std::memcmp(stored, reinterpret_cast<void*>(address), size);
  check_other_blocks(access, sector, bytes, address, repeats);

  const Latest& hazard = use == Use::kWrite ? sector.async_read : sector.write;
  if (hazard.bytes & bytes && !view.follows(hazard.stamp, stamp.lane)) {
    const bool is_async = hazard.stamp.is_async();
    fail(is_async ? Check::kAsync : Check::kRace, stamp.lane, verb(use), " ", Hex{address},
         ", which ", hazard.stamp.describe(), use == Use::kWrite ? " reads" : " writes",
         ", with no ", is_async ? "wait" : "barrier", " between the two");
  }
  if (use == Use::kWrite || (use == Use::kRead && stamp.is_async())) {
    Latest& latest = use == Use::kWrite ? sector.write : sector.async_read;
    const bool continues = latest.stamp.agent == stamp.agent && latest.stamp.time == stamp.time;
    latest = {{stamp.time, stamp.agent, kWholeWarp}, continues ? latest.bytes | bytes : bytes};
  }

  const auto is_new = [&](int i) {
    return !(mine[i] | theirs[i] | mine[kAtomic] | theirs[kAtomic]);
  };
  bytes_touched +=
      kSector * ((use != Use::kWrite && is_new(kRead)) + (use != Use::kRead && is_new(kWrite)));
  mine[int(use)] |= bytes;
  return reinterpret_cast<uint8_t*>(address);
}

void GlobalMemory::check_other_blocks(const Access& access, const Sector& sector, uint32_t bytes,
                                      uint64_t address, bool repeats) const {
  for (const Use theirs : {Use::kWrite, Use::kAtomic, Use::kRead}) {
    if (!(sector.by_earlier_blocks[int(theirs)] & bytes)) continue;
    if (theirs == access.use ? theirs == Use::kWrite && !repeats : !handed_over_) {
      fail(Check::kRace, access.stamp.lane, verb(access.use), " ", Hex{address},
           ", which another block of this launch ", verb(theirs));
    }
  }
}

}  // namespace emulator
