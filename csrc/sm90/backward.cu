// The backward. plan.cuh has its jobs, and buffers.cuh its shared memory. Blocks are independent.
//
// Thread roles (schedule.cuh).
//   warp 0         loads
//   warps 1, 2     the delta warps: a lane to a row of each box of queries, for its statistics
//   warp 3         writes the padding
//   two workers    key_seat.cuh or query_seat.cuh, by the job
//
// Barriers, in the life of a buffer of queries. A buffer of keys has only the first and the last.
//   1. full       Q, dO and O have landed.                 S and dP start. Delta is computed.
//   2. ready      The statistics are written; O is free.   P and dS. dS may take O's place.
//   3. d_scores   dS is written. Only if the step has dQ.  One worker multiplies it by K.
//   4. empty      Both workers have finished.              The loader fills it again.

#include "common/padding.cuh"
#include "sm90/delta.cuh"
#include "sm90/key_seat.cuh"
#include "sm90/query_seat.cuh"
#include "sm90/source.cuh"

namespace packattn::sm90 {

struct BackwardMaps {
  CUtensorMap q, k, v, out, d_out, sums;
};

using BackwardSchedule = Schedule<EverySlot<kSpan>>;

namespace {

template <Element kElement, int kDim>
class BackwardBlock {
  using QueryBuffer = typename Buffers<kDim>::QueryBuffer;

 public:
  PACKATTN_DEVICE BackwardBlock(const BackwardMaps& maps, const Backward& problem,
                                const Workspace& workspace, Fold fold)
      : maps_(maps), problem_(problem), workspace_(workspace), fold_(fold) {}

  PACKATTN_DEVICE void support(int warp, const BackwardSchedule& schedule) {
    if (warp == 0) {
      schedule.run(problem_, buffers_.mailbox, [&](const Job& job) { load(job); });
    } else if (warp <= kDeltaWarps) {
      buffers_.mailbox.for_each([&](const Job& job) { prepare(job); });
    } else {
      buffers_.mailbox.for_each([&](const Job& job) { pad(job); });
    }
  }

  PACKATTN_DEVICE void work(int seat) {
    buffers_.mailbox.for_each([&](const Job& job) {
      const Plan plan = plan_of(job);
      if (job.part == kQueries) {
        plan.for_each_sweep([&](const Sweep& sweep, int bundle) {
          QuerySeat<kElement, kDim>(problem_, plan, sweep, bundle, seat, buffers_).run();
          seat ^= 1;
        });
      } else if (plan.has_keys()) {
        KeySeat<kElement, kDim>(problem_, maps_.sums, plan, seat, buffers_).run();
        seat ^= 1;
      }
    });
  }

 private:
  PACKATTN_DEVICE Plan plan_of(const Job& job) const { return {problem_, workspace_, fold_, job}; }

  PACKATTN_DEVICE void load(const Job& job) {
    const Plan plan = plan_of(job);
    const bool has_work =
        job.part == kQueries ? plan.has_queries() : job.tile * kSpan < job.slot.capacity;
    if (!has_work) return;
    buffers_.mailbox.post(job);

    const Source source(problem_, job.slot);
    const auto load_queries = [&](const Box& queries) {
      buffers_.queries.fill((plan.is_summed ? 2 : 3) * Tile<kDim>::kBytes, [&](auto reserved) {
        const QueryBuffer buffer{reserved};
        source.load(buffer.d_out(), maps_.d_out, queries, buffer.full());
        if (!plan.is_summed) source.load(buffer.out(), maps_.out, queries, buffer.full());
        source.load(buffer.q(), maps_.q, queries, buffer.full());
      });
    };
    if (job.part == kQueries) {
      plan.for_each_sweep([&](const Sweep& sweep, int bundle) {
        plan.for_each_seat(sweep, bundle, load_queries);
#pragma unroll 1
        for (int tile = 0; tile < sweep.key_tiles(); ++tile) {
          source.load_keys<kDim>(buffers_.keys, maps_, sweep.key_tile(tile), job.kv_head);
        }
      });
    } else if (plan.has_keys()) {
#pragma unroll 1
      for (int seat = 0; seat < plan.seats(); ++seat) {
        source.load_keys<kDim>(buffers_.keys, maps_, plan.keys(seat), job.kv_head);
      }
#pragma unroll 1
      for (int seat = 0; plan.is_summed && seat < plan.seats(); ++seat) {
        buffers_.keys.post([](auto /*blank*/) {});
      }
      plan.for_each_step(load_queries);
    }
  }

  PACKATTN_DEVICE void prepare(const Job& job) {
    const Plan plan = plan_of(job);
    const auto prepare_box = [&](const Box& queries) { write_statistics(plan, queries); };
    if (job.part == kQueries) {
      plan.for_each_sweep(
          [&](const Sweep& sweep, int bundle) { plan.for_each_seat(sweep, bundle, prepare_box); });
    } else if (plan.has_keys()) {
      plan.for_each_step(prepare_box);
    }
  }

  // The loads from global memory are under way while the tiles land.
  PACKATTN_DEVICE void write_statistics(const Plan& plan, const Box& queries) {
    const int row = threadIdx.x - 32, index = queries.lse_index(problem_, plan.offset, row);
    const bool present = queries.holds(row);
    const float lse = ptx::load_global_4(problem_.lse + index, present, INFINITY);
    const float d_lse = load_d_lse(problem_, index, present && !plan.is_summed);
    float delta = ptx::load_global_4(workspace_.delta + index, present && plan.is_summed, 0);

    const QueryBuffer buffer{buffers_.queries.take()};
    if (!plan.is_summed) {
      Dot<kElement> dot;
#pragma unroll 2
      for (int chunk = 0; chunk < kDim / 8; ++chunk) {
        dot.add(ptx::load_shared_16(buffer.out().chunk(row, chunk)),
                ptx::load_shared_16(buffer.d_out().chunk(row, chunk)));
      }
      delta = dot.total() - d_lse;
    }
    buffer.statistics().store(BoxStatistics::kLse, row, lse * kLog2E);
    buffer.statistics().store(BoxStatistics::kDelta, row, delta);
    __syncwarp();
    buffer.ready().arrive(ptx::lane() == 0);
  }

  PACKATTN_DEVICE void pad(const Job& job) const {
    if (job.part != kKeys) return;
    const SlotRows<kDim> rows{problem_, job.slot, job.kv_head};
    pad_gradients<32>(problem_, rows, range_from(job.tile * kSpan, kSpan), ptx::lane());
    __syncwarp();
  }

  const BackwardMaps& maps_;
  const Backward& problem_;
  const Workspace& workspace_;
  const Fold fold_;
  Buffers<kDim> buffers_;
};

}  // namespace

template <Element kElement, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardMaps maps,
                    const __grid_constant__ Backward problem, const Workspace workspace,
                    const Fold fold, const BackwardSchedule schedule) {
  BackwardBlock<kElement, kDim> block(maps, problem, workspace, fold);
  run_roles([] { Buffers<kDim>::initialize(); }, [&](int warp) { block.support(warp, schedule); },
            [&](int worker) { block.work(worker); });
}

int64_t workspace_bytes(const Problem& problem) { return Workspace::bytes(problem); }

void backward(const Backward& problem, const Device& device) {
  const Fold fold(problem.group.value);
  const Workspace workspace(problem);
  const BackwardSchedule schedule(problem, device, {1}, kParts, problem.workspace);
  const uint32_t head_bytes = problem.dim * kElementBytes, token_bytes = problem.heads * head_bytes;
  const Strided out{problem.out, int64_t{problem.row_length.value} * token_bytes, token_bytes,
                    head_bytes};
  BackwardMaps maps{map_queries(problem, problem.q, fold),
                    map_keys(problem, problem.k),
                    map_keys(problem, problem.v),
                    map_queries(problem, out, fold),
                    map_queries(problem, problem.d_out, fold),
                    {}};
  if (workspace.sums) {
    maps.sums =
        map_matrix(workspace.sums, Workspace::pieces(problem), kPieceFloats, problem.dim / kPiece);
    start_sums(problem, device);
  }
  specialize(problem, [&](auto element, auto dim) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kDim = decltype(dim)::value;
    launch(backward_kernel<kElement, kDim>,
           {schedule.blocks(device), kThreads, Buffers<kDim>::kBytes}, device, maps, problem,
           workspace, fold, schedule);
  });
  if (workspace.sums) finish_sums(problem, device);
}

}  // namespace packattn::sm90
