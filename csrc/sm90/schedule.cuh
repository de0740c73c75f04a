// The frame of a persistent kernel: one block to a multiprocessor, which runs job after job.
//
// Warpgroup 0 gives most of its registers to warpgroups 1 and 2, the workers. Its first warp, the
// loader, draws tickets from a counter, finds each ticket's job in the offsets, posts the job in a
// mailbox, and starts its loads. So it runs ahead of the workers, across documents, as far as the
// buffers allow. Both sides derive the order of tiles from the job with the same code.
//
// A job has two seats. The workers swap them after every job, so that a run of documents which fill
// only the first seat keeps both workers busy. No result depends on who computed it.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/work.cuh"
#include "ptx/counter.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/ring.cuh"

namespace packattn::sm90 {

constexpr int kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps;
constexpr int kWorkers = 2, kWorkerWarps = kWorkers * kGroupWarps;
constexpr int kWorkerThreads = kWorkers * kGroupThreads, kThreads = kGroupThreads + kWorkerThreads;
constexpr uint32_t kSharedLimit = 227 * 1024;

// Every thread starts with 168 registers, and the block's total cannot grow.
constexpr int kLoaderRegisters = 40, kWorkerRegisters = 232;
static_assert(kLoaderRegisters + kWorkers * kWorkerRegisters == (1 + kWorkers) * 168);

struct Job {
  Slot slot;
  int tile;  // counted from the start of the slot; negative when no job is left
  int kv_head;
  int part;  // of the work on that tile and key head
};

constexpr int kMailboxJobs = 4;

// Every warp but the loader reads every job. The barriers lie after the jobs.
template <uint32_t kStart>
class Mailbox {
  static constexpr uint32_t kJobBytes = 32;
  using Jobs = Ring<kStart, kMailboxJobs, kJobBytes, kStart + kMailboxJobs * kJobBytes>;
  static_assert(kStart % 16 == 0);

 public:
  static constexpr uint32_t kEnd = Jobs::kBarriersEnd;

  static PACKATTN_DEVICE void initialize() { Jobs::initialize(kThreads / 32 - 1); }

  PACKATTN_DEVICE void post(const Job& job) {
    jobs_.post([&](auto buffer) {
      const Slot& slot = job.slot;
      ptx::store_shared_16(buffer.data(), make_uint4(slot.offset, slot.length, slot.capacity, 0));
      ptx::store_shared_16(buffer.data() + 16, make_uint4(job.tile, job.kv_head, job.part, 0));
    });
  }

  // Calls `run(job)` for every job of the block.
  template <typename Run>
  PACKATTN_DEVICE void for_each(Run run) {
    while (true) {
      const auto buffer = jobs_.take();
      const uint4 a = ptx::load_shared_16(buffer.data());
      const uint4 b = ptx::load_shared_16(buffer.data() + 16);
      using ptx::uniform;
      const Job job{
          {uniform(a.x), uniform(a.y), uniform(a.z)}, uniform(b.x), uniform(b.y), uniform(b.z)};
      buffer.release();
      if (job.tile < 0) return;
      run(job);
    }
  }

 private:
  Jobs jobs_;
};

// One ticket for each part of each block of a `Grid`. Tile numbers fall as tickets rise, so that a
// document's longest jobs under a causal mask start first.
template <typename Numbering>
class Schedule {
 public:
  // Queues the clearing of `counter`.
  Schedule(const Problem& problem, const Device& device, Numbering numbering, int parts,
           void* counter)
      : numbering_(numbering),
        grid_(problem, numbering),
        parts_(parts),
        counter_(static_cast<uint32_t*>(counter)) {
    if (grid_.blocks * parts > INT32_MAX - 2 * device.multiprocessors) {
      throw std::length_error("too many documents times heads");
    }
    tickets_ = grid_.blocks * parts;
    check(cudaMemsetAsync(counter, 0, sizeof *counter_, static_cast<cudaStream_t>(device.stream)),
          "clear the ticket counter");
  }

  int blocks(const Device& device) const { return std::min(tickets_, device.multiprocessors); }

  // The loader's loop. `load(job)` posts the job and starts its loads, unless it has no work.
  template <typename Mailbox, typename Load>
  PACKATTN_DEVICE void run(const Problem& problem, Mailbox& mailbox, Load load) const {
    bool draw_early = false;
    for (int ticket = blockIdx.x; ticket < tickets_;) {
      uint32_t drawn = 0;
      ptx::count_up(counter_, drawn, draw_early && ptx::lane() == 0);
      const Job job = job_of(problem, ticket);
      load(job);
      ptx::count_up(counter_, drawn, !draw_early && ptx::lane() == 0);
      ticket = gridDim.x + ptx::uniform(drawn);
      draw_early = job.slot.length < kShortDocument;
    }
    mailbox.post({{}, -1});
  }

 private:
  // Among short documents the counter's latency matters, so the next ticket is drawn a job ahead.
  // Among long ones, that would keep a long job from a block that is free.
  static constexpr int kShortDocument = 256;

  PACKATTN_DEVICE Job job_of(const Problem& problem, int ticket) const {
    const int block = ticket / parts_;
    const Work work =
        find_work(problem, numbering_, grid_.tiles.value - 1 - grid_.tile_number(block));
    return {work.slot, work.tile, grid_.kv_head(block), ticket % parts_};
  }

  Numbering numbering_;
  Grid grid_;
  Divisor parts_;
  int tickets_;
  uint32_t* counter_;
};

// Runs a block. One thread calls `initialize()`, the warps of warpgroup 0 call `support(warp)`, and
// the workers call `work(worker)`.
template <typename Initialize, typename Support, typename Work>
PACKATTN_DEVICE void run_roles(Initialize initialize, Support support, Work work) {
  if (threadIdx.x == 0) {
    initialize();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  const int warp = ptx::warp();
  if (warp < kGroupWarps) {
    ptx::shrink_registers<kLoaderRegisters>();
    support(warp);
  } else {
    ptx::grow_registers<kWorkerRegisters>();
    work(warp / kGroupWarps - 1);
  }
}

}  // namespace packattn::sm90
