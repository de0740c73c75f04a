// The allocations that one launch may address. They are the host's own memory, used in place.
#pragma once

#include <cstdlib>
#include <memory>

#include "cache.h"

namespace emulator {

// Also in library.py.
struct Span {
  uint64_t start, size;
};

class GlobalMemory {
 public:
  // The spans are sorted and disjoint. With a `cache`, accesses go through it, and races go
  // unchecked.
  GlobalMemory(const Span* spans, int count, Cache* cache);

  static uint32_t lines(const Span* spans, int count);  // of a cache, that the spans can touch
  bool is_checked() const { return !cache_; }

  // Blocks run one after another.
  void begin_block();

  // After an atomic with an ordering, a strong load or a fence for the whole GPU, a block may have
  // been handed another block's data.
  void note_handover() { handed_over_ = true; }

  // `size` is a power of two up to 16, and `address` must be a multiple of it.
  // Given `stored`, a write may repeat another block's, if those are the bytes that it left.
  uint8_t* access(const Access& access, uint64_t address, int size, const void* stored = nullptr);

  // Checks bounds alone, and counts nothing.
  const uint8_t* peek(int lane, uint64_t address, int size);

  uint64_t bytes_requested = 0;
  uint64_t bytes_touched = 0;

 private:
  struct Latest {
    Stamp stamp;
    uint32_t bytes;
  };
  // 32 bytes of memory. Each `uint32_t` but the first is a mask of them; arrays go by Use.
  struct Sector {
    uint32_t block;
    uint32_t by_this_block[3], by_earlier_blocks[3];
    Latest write, async_read;  // of this block
  };
  struct Free {
    void operator()(Sector* sectors) const { std::free(sectors); }
  };
  struct Allocation : Span {
    uint32_t first_line;
    std::unique_ptr<Sector[], Free> sectors;  // from calloc, so untouched pages cost nothing

    bool holds(uint64_t address, int bytes) const {
      return address - start < size && address - start + bytes <= size;
    }
  };

  Allocation& find(int lane, Use use, uint64_t address, int size);
  void check_other_blocks(const Access& access, const Sector& sector, uint32_t bytes,
                          uint64_t address, bool repeats) const;

  std::vector<Allocation> allocations_;
  Cache* cache_;
  Allocation* recent_ = nullptr;
  uint32_t block_ = 0;
  bool handed_over_ = false;
};

}  // namespace emulator
