#include "shared_memory.h"

#include <cstring>

namespace emulator {

SharedMemory::SharedMemory(uint32_t size, bool copies_need_fence, bool checks_races)
    : bytes_(size),
      history_(checks_races ? (size + 15) / 16 : 0),
      copies_need_fence_(copies_need_fence) {}

void SharedMemory::reset() {
  if (history_.empty()) return;
  std::fill(bytes_.begin(), bytes_.end(), 0xff);  // NaN in every format
  for (auto& records : history_) records.clear();
}

void SharedMemory::write(const Access& access, uint64_t address, int size, const void* data) {
  std::memcpy(visit(access, address, size, data), data, size);
}

uint8_t* SharedMemory::visit(const Access& access, uint64_t address, int size, const void* data) {
  const auto& [view, stamp, use, line] = access;
  const uint64_t offset = address - kSharedStart;
  if (offset >= bytes_.size() || offset + size > bytes_.size()) {
    fail(Check::kAccess, stamp.lane, verb(use), " ", size, " bytes at offset ", int64_t(offset),
         " of shared memory, outside the block's ", bytes_.size(), " bytes");
  }
  if (address & (size - 1)) {
    fail(Check::kAccess, stamp.lane, verb(use), " ", size, " bytes at the misaligned offset ",
         offset, " of shared memory");
  }
  uint8_t* const place = &bytes_[offset];
  if (history_.empty()) return place;
  const uint16_t bytes = ((1u << size) - 1) << offset % 16;
  std::vector<Record>& records = history_[offset / 16];
  const bool needs_fence = stamp.in_async_proxy();
  Record* repeated = nullptr;

  for (Record& earlier : records) {
    if (!(earlier.bytes & bytes)) continue;
    if (earlier.use == use && use != Use::kWrite) {
      if (earlier.stamp.agent == stamp.agent && earlier.bytes == bytes) repeated = &earlier;
    } else if (!view.follows(earlier.stamp, stamp.lane)) {
      // Where a tensor is replicated over threads, Triton lets all of them store it.
      const bool same_store = earlier.use == use && !earlier.stamp.in_async_proxy() &&
                              earlier.line == line && !std::memcmp(place, data, size);
      if (!same_store) report(access, earlier, offset);
    } else if (needs_fence && use == Use::kRead && !earlier.stamp.in_async_proxy() &&
               (copies_need_fence_ || !earlier.stamp.is_async()) &&
               earlier.stamp.time > view.clock.fenced[earlier.stamp.agent]) {
      fail(Check::kAsync, stamp.lane, "reads offset ", offset,
           " of shared memory through the async proxy, with no fence.proxy.async since ",
           earlier.stamp.describe(), " wrote it at line ", earlier.line);
    }
  }

  Record record{stamp, line, bytes, use};
  if (repeated) {
    if (!stamp.is_async() && !view.follows(repeated->stamp, stamp.lane)) {
      record.stamp.lane = kSeveralLanes;
    }
    *repeated = record;
    return place;
  }
  if (use == Use::kWrite) {
    for (Record& earlier : records) earlier.bytes &= ~bytes;
    std::erase_if(records, [](const Record& earlier) { return !earlier.bytes; });
  }
  records.push_back(record);
  return place;
}

void SharedMemory::report(const Access& access, const Record& earlier, uint64_t offset) const {
  const bool is_async = earlier.stamp.is_async();
  fail(is_async ? Check::kAsync : Check::kRace, access.stamp.lane, verb(access.use), " offset ",
       offset, " of shared memory, which ", earlier.stamp.describe(), " ", verb(earlier.use),
       " at line ", earlier.line,
       is_async ? ", and no wait for that comes before this thread's access"
                : ", with no barrier between the two");
}

int bank_conflicts(const uint64_t (&addresses)[kLanes], LaneMask lanes, int size) {
  // The hardware serves 128 bytes a pass: the whole warp, or for wide accesses a half or a quarter.
  const int shift = std::countr_zero(unsigned(std::max(size, 4))), banks = 128 >> shift;
  int conflicts = 0;
  for (int first = 0; first < kLanes; first += banks) {
    const LaneMask served = lanes & (kAllLanes >> (kLanes - banks)) << first;
    LaneMask used = 0;
    for_each_lane(served, [&](int l) { used |= 1u << (addresses[l] >> shift & (banks - 1)); });
    if (std::popcount(used) == std::popcount(served)) continue;

    uint32_t words[kLanes][kLanes];  // the distinct ones in each bank
    int depth[kLanes] = {};
    for_each_lane(served, [&](int l) {
      const uint32_t word = addresses[l] >> shift, bank = word & (banks - 1);
      uint32_t* const end = words[bank] + depth[bank];
      if (std::find(words[bank], end, word) == end) words[bank][depth[bank]++] = word;
    });
    conflicts += *std::max_element(depth, depth + banks) - 1;
  }
  return conflicts;
}

}  // namespace emulator
