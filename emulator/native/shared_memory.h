// A block's shared memory, with the history of each 16 bytes that the race checks need.
#pragma once

#include "order.h"

namespace emulator {

// The first kilobyte belongs to the system, as on the hardware. Also in program.py.
constexpr uint32_t kSharedStart = 1024;

class SharedMemory {
 public:
  SharedMemory(uint32_t size, bool copies_need_fence, bool checks_races);
  void reset();

  // `size` is a power of two up to 16, and `address` must be a multiple of it.
  const uint8_t* read(const Access& access, uint64_t address, int size) {
    return visit(access, address, size, nullptr);
  }
  void write(const Access& access, uint64_t address, int size, const void* data);
  uint8_t* update(const Access& access, uint64_t address, int size) {
    return visit(access, address, size, nullptr);
  }

 private:
  struct Record {
    Stamp stamp;
    uint32_t line;
    uint16_t bytes;  // a mask
    Use use;
  };

  uint8_t* visit(const Access& access, uint64_t address, int size, const void* data);
  [[noreturn]] void report(const Access& access, const Record& earlier, uint64_t address) const;

  std::vector<uint8_t> bytes_;
  std::vector<std::vector<Record>> history_;  // empty if races go unchecked
  bool copies_need_fence_;
};

// The passes through the 32 banks that one instruction needs beyond the fewest possible.
int bank_conflicts(const uint64_t (&addresses)[kLanes], LaneMask lanes, int size);

}  // namespace emulator
