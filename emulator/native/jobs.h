// Counts the jobs of a block, and those of them that found no work.
//
// A block is one job, unless it draws tickets. A ticket is what a relaxed atomic on global memory
// returns. Work is a tensor core instruction, an asynchronous copy, or a store to global memory.
#pragma once

#include <algorithm>

namespace emulator {

class Jobs {
 public:
  void note_work(int warp) { workers_ |= 1u << warp; }

  // Only the warp that draws is watched, since the others may be several jobs behind it.
  void note_ticket(int warp) {
    const bool worked = workers_ >> warp & 1;
    done_ += worked;
    missed_ += !worked && drawers_ >> warp & 1;  // a warp's prologue is no job
    drawers_ |= 1u << warp;
    workers_ &= ~(1u << warp);
  }

  // Once the block has ended. The ticket that told it to stop is no job.
  int done() const { return done_ + bool(drawers_ ? workers_ & drawers_ : workers_); }
  int empty() const { return std::max(missed_, int{!done()}); }

 private:
  unsigned workers_ = 0, drawers_ = 0;  // a bit for each warp
  int done_ = 0, missed_ = 0;
};

}  // namespace emulator
