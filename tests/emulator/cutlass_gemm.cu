// CUTLASS's own Hopper GEMM: a producer warpgroup feeds two consumers through TMA and mbarriers,
// registers move between them by setmaxnreg, and the result leaves by stmatrix and TMA.

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass/device_kernel.h"

namespace calibration {

using namespace cutlass;
using cute::_1, cute::_128, cute::_64, cute::Shape;
using Tile = Shape<_64, _128, _64>;
using Cluster = Shape<_1, _1, _1>;

using Epilogue =
    epilogue::collective::CollectiveBuilder<arch::Sm90, arch::OpClassTensorOp, Tile, Cluster,
                                            epilogue::collective::EpilogueTileAuto, float, float,
                                            void, layout::RowMajor, 8, bfloat16_t, layout::RowMajor,
                                            8, epilogue::TmaWarpSpecialized>::CollectiveOp;
using Mainloop =
    gemm::collective::CollectiveBuilder<arch::Sm90, arch::OpClassTensorOp, bfloat16_t,
                                        layout::RowMajor, 8, bfloat16_t, layout::ColumnMajor, 8,
                                        float, Tile, Cluster, gemm::collective::StageCount<3>,
                                        gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
using Gemm = gemm::kernel::GemmUniversal<Shape<int, int, int>, Mainloop, Epilogue>;

}  // namespace calibration

using namespace calibration;

// A is [m, k], B is [n, k] and C is [m, n]. With few multiprocessors, each block takes many tiles.
extern "C" int pingpong(bfloat16_t* a, bfloat16_t* b, bfloat16_t* c, int m, int n, int k) {
  const Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm,
                                  {m, n, k},
                                  {a, {k, _1{}, 0}, b, {k, _1{}, 0}},
                                  {{}, nullptr, {}, c, {n, _1{}, 0}},
                                  {/*device_id=*/0, /*sm_count=*/2}};
  const Gemm::Params parameters = Gemm::to_underlying_arguments(arguments, nullptr);
  cudaFuncSetAttribute(device_kernel<Gemm>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       Gemm::SharedStorageSize);
  device_kernel<Gemm>
      <<<Gemm::get_grid_shape(parameters), Gemm::get_block_shape(), Gemm::SharedStorageSize>>>(
          parameters);
  return cudaGetLastError();
}
