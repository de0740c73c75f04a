// The launch after the backward, if it has chunks. It adds the partials to dK and dV, in float32
// and in the order of their chunks.
//
// Thread roles. A warp takes four tokens at a time, and a lane 16 bytes of dK and of dV. There is
// no shared memory and no barrier.

#include "common/launch.cuh"
#include "common/small_kernels.cuh"
#include "common/token_runs.cuh"
#include "ptx/math.cuh"

namespace packattn {
namespace {

constexpr int kThreads = 512, kKeysPerBlock = 96;

template <Element kElement>
class VectorSum {
 public:
  PACKATTN_DEVICE explicit VectorSum(uint4 x)
      : sums_{unpack(x.x), unpack(x.y), unpack(x.z), unpack(x.w)} {}

  PACKATTN_DEVICE void add(uint4 x) { add(0, x.x), add(1, x.y), add(2, x.z), add(3, x.w); }
  PACKATTN_DEVICE uint4 rounded() const { return {word(0), word(1), word(2), word(3)}; }

 private:
  static PACKATTN_DEVICE float2 unpack(uint32_t pair) { return ptx::unpack<kElement>(pair); }
  PACKATTN_DEVICE void add(int i, uint32_t pair) {
    const float2 x = unpack(pair);
    sums_[i].x += x.x, sums_[i].y += x.y;
  }
  PACKATTN_DEVICE uint32_t word(int i) const { return ptx::pack<kElement>(sums_[i].x, sums_[i].y); }

  float2 sums_[4];
};

}  // namespace

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 1)
    sum_partials_kernel(const BackwardParams params, const BackwardWorkspace workspace) {
  const int row_bytes = params.kv_heads * params.head_dim * kElementBytes;
  const auto chunks_that_see = [&](int length, int key) {
    const Chunks chunks = workspace.split.chunks(length);
    const Range tiles = workspace.tiles_that_see(Mask(params, length), key);
    return Range{chunks.containing(tiles.end - 1), chunks.containing(tiles.begin) + 1};
  };
  const auto has_partials = [&](const Segment& segment, Range run) {
    if (run.begin >= segment.length) return false;
    const Range chunks = chunks_that_see(segment.length, run.begin);
    return chunks.end - chunks.begin > 1;
  };
  for_each_run<kThreads>(params, 0, has_partials, [&](const Segment& segment, Range run) {
    const Range tokens = run & Range{0, segment.length},
                chunks = chunks_that_see(segment.length, run.begin);
    const int64_t start = int64_t{segment.offset + tokens.begin} * row_bytes;
#pragma unroll 2
    for (int byte = 16 * ptx::lane(); byte < (tokens.end - tokens.begin) * row_bytes;
         byte += 16 * 32) {
      const auto at = [&](char* x) { return reinterpret_cast<uint4*>(x + start + byte); };
      VectorSum<kElement> d_k(*at(params.d_k)), d_v(*at(params.d_v));
#pragma unroll 1
      for (int chunk = chunks.begin + 1; chunk < chunks.end; ++chunk) {
        const KvGradients partials = workspace.partials(chunk);
        d_k.add(__ldg(at(partials.d_k))), d_v.add(__ldg(at(partials.d_v)));
      }
      *at(params.d_k) = d_k.rounded(), *at(params.d_v) = d_v.rounded();
    }
  });
}

void sum_partials(const BackwardParams& params, const BackwardWorkspace& workspace,
                  const CudaDevice& device) {
  if (!workspace.has_partials()) return;
  const bool is_bf16 = params.element == Element::kBf16;
  launch(is_bf16 ? sum_partials_kernel<Element::kBf16> : sum_partials_kernel<Element::kFp16>,
         {blocks_for(params.tokens * params.kv_heads, kKeysPerBlock, device), kThreads, 0}, device,
         params, workspace);
}

}  // namespace packattn
