// A simulated L2: fully associative, least recently used, write-back, in lines of four sectors.
#pragma once

#include "order.h"

namespace emulator {

constexpr int kSector = 32, kLine = 128;

class Cache {
 public:
  // Memory is `lines` lines, numbered from 0. The cache starts empty.
  Cache(uint64_t capacity_bytes, uint32_t lines)
      : free_(capacity_bytes / kLine), head_(lines), lines_(lines + 1) {
    lines_[head_].newer = lines_[head_].older = head_;
  }

  // A write fetches nothing. A sector counts as written to DRAM from when it first turns dirty.
  void access(uint32_t index, int sector, Use use) {
    if (lines_[head_].older != index) make_newest(index);
    Line& line = lines_[index];
    const uint8_t bit = 1 << sector;
    dram_bytes += kSector * (use != Use::kWrite && !(line.valid & bit));
    line.valid |= bit;
    if (use == Use::kRead) return;
    dram_bytes += kSector * !(line.dirty & bit);
    line.dirty |= bit;
  }

  uint64_t dram_bytes = 0;

 private:
  struct Line {
    uint32_t newer, older;  // a ring through `head_`
    uint8_t valid, dirty;   // a bit for each sector
  };

  void make_newest(uint32_t index) {
    if (lines_[index].valid) {
      unlink(index);
    } else if (free_) {
      --free_;
    } else {
      const uint32_t oldest = lines_[head_].newer;
      unlink(oldest);
      lines_[oldest] = {};
    }
    lines_[index].newer = head_;
    lines_[index].older = lines_[head_].older;
    lines_[lines_[head_].older].newer = index;
    lines_[head_].older = index;
  }

  void unlink(uint32_t index) {
    const Line line = lines_[index];
    lines_[line.newer].older = line.older;
    lines_[line.older].newer = line.newer;
  }

  uint64_t free_;
  const uint32_t head_;
  std::vector<Line> lines_;
};

}  // namespace emulator
