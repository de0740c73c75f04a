// GEMMs and copies in which every fragment layout, descriptor and tensor map is CuTe's.
// Each function takes A as [M, K] and B as [N, K], both row-major, and writes C as [M, N].

#include <cute/tensor.hpp>

namespace calibration {

using namespace cute;

constexpr int kM = 64, kN = 128, kK = 64;

template <int kRows, int kColumns, typename T>
__host__ __device__ auto matrix(T* data) {
  return make_tensor(make_gmem_ptr(data), Shape<Int<kRows>, Int<kColumns>>{}, LayoutRight{});
}

template <typename From, typename To>
__device__ void copy_by_block(const From& from, To to) {
  for (int i = threadIdx.x; i < size(from); i += blockDim.x) to(i) = from(i);
}

// Fragments come straight from global memory, so nothing but the MMA's layouts is involved.
template <typename Operation, typename T>
__global__ void warp_gemm(const T* a, const T* b, float* c) {
  auto mma = make_tiled_mma(Operation{}, Layout<Shape<_2, _2>>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto left = mine.partition_fragment_A(matrix<kM, kK>(a));
  auto right = mine.partition_fragment_B(matrix<kN, kK>(b));
  auto total = mine.partition_fragment_C(matrix<kM, kN>(c));
  copy(mine.partition_A(matrix<kM, kK>(a)), left);
  copy(mine.partition_B(matrix<kN, kK>(b)), right);
  clear(total);
  gemm(mma, left, right, total);
  copy(total, mine.partition_C(matrix<kM, kN>(c)));
}

// Through shared memory in `Order`: in by ldmatrix, and out by stmatrix.
template <typename Load, typename Store, typename Order>
__global__ void staged_gemm(const half_t* a, const half_t* b, float* c) {
  __shared__ alignas(16) half_t a_data[kM * kK], b_data[kN * kK], c_data[kM * kN];
  auto a_tile = make_tensor(make_smem_ptr(a_data), Shape<Int<kM>, Int<kK>>{}, Order{});
  auto b_tile = make_tensor(make_smem_ptr(b_data), Shape<Int<kN>, Int<kK>>{}, Order{});
  auto c_tile = make_tensor(make_smem_ptr(c_data), Shape<Int<kM>, Int<kN>>{}, Order{});
  copy_by_block(matrix<kM, kK>(a), a_tile);
  copy_by_block(matrix<kN, kK>(b), b_tile);
  __syncthreads();

  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_4, _1>>{},
                            Tile<_64, _16, _16>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto left = mine.partition_fragment_A(a_tile);
  auto right = mine.partition_fragment_B(b_tile);
  auto total = mine.partition_fragment_C(c_tile);
  const auto load = [](auto tiled, auto tile, auto& fragments) {
    auto part = tiled.get_slice(threadIdx.x);
    copy(tiled, part.partition_S(tile), part.retile_D(fragments));
  };
  load(make_tiled_copy_A(Copy_Atom<Load, half_t>{}, mma), a_tile, left);
  load(make_tiled_copy_B(Copy_Atom<Load, half_t>{}, mma), b_tile, right);
  clear(total);
  gemm(mma, left, right, total);

  auto rounded = make_fragment_like<half_t>(total);
  for (int i = 0; i < size(total); ++i) rounded(i) = half_t(total(i));
  auto store = make_tiled_copy_C(Copy_Atom<Store, half_t>{}, mma);
  auto part = store.get_slice(threadIdx.x);
  copy(store, part.retile_S(rounded), part.partition_D(c_tile));
  __syncthreads();
  copy_by_block(c_tile, matrix<kM, kN>(c));
}

template <typename Operation, typename Atom, bool kAInRegisters>
__global__ void warpgroup_gemm(const half_t* a, const half_t* b, float* c) {
  __shared__ alignas(1024) half_t a_data[kM * kK], b_data[kN * kK];
  auto a_tile = make_tensor(make_smem_ptr(a_data), tile_to_shape(Atom{}, Shape<_64, _64>{}));
  auto b_tile = make_tensor(make_smem_ptr(b_data), tile_to_shape(Atom{}, Shape<_128, _64>{}));
  copy_by_block(matrix<kM, kK>(a), a_tile);
  copy_by_block(matrix<kN, kK>(b), b_tile);
  tma_store_fence();
  __syncthreads();

  auto mma = make_tiled_mma(Operation{});
  auto mine = mma.get_slice(threadIdx.x);
  auto left = [&] {
    if constexpr (kAInRegisters) {
      auto fragments = mine.partition_fragment_A(matrix<kM, kK>(a));
      copy(mine.partition_A(matrix<kM, kK>(a)), fragments);
      return fragments;
    } else {
      return mine.partition_fragment_A(a_tile);
    }
  }();
  auto total = mine.partition_fragment_C(matrix<kM, kN>(c));
  clear(total);
  warpgroup_fence_operand(total);
  warpgroup_arrive();
  gemm(mma, left, mine.partition_fragment_B(b_tile), total);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(total);
  copy(total, mine.partition_C(matrix<kM, kN>(c)));
}

template <typename T>
int launch(void (*kernel)(const T*, const T*, float*), void* a, void* b, float* c) {
  kernel<<<1, 128>>>(static_cast<T*>(a), static_cast<T*>(b), c);
  return cudaGetLastError();
}

template <GMMA::Major kMajor>
using FromShared = SM90_64x128x16_F32F16F16_SS<kMajor, kMajor>;
template <GMMA::Major kMajor>
using FromRegisters = SM90_64x128x16_F32F16F16_RS<GMMA::Major::K, kMajor>;

// A copy of a whole tensor into `Tile` by TMA, and from there by plain loads into `seen`
// and by TMA into the second tensor.
template <typename Tile, typename Load, typename Store>
__global__ void box_copy(const __grid_constant__ Load load, const __grid_constant__ Store store,
                         half_t* seen) {
  __shared__ alignas(1024) half_t data[cosize_v<Tile>];
  __shared__ uint64_t arrived;
  auto tile = make_tensor(make_smem_ptr(data), Tile{});
  if (threadIdx.x == 0) {
    initialize_barrier(arrived);
    set_barrier_transaction_bytes(arrived, sizeof data);
    auto part = load.get_slice(0);
    copy(load.with(arrived), part.partition_S(load.get_tma_tensor(product_each(shape(tile)))),
         part.partition_D(tile));
  }
  __syncthreads();
  wait_barrier(arrived, 0);
  copy_by_block(tile, make_tensor(make_gmem_ptr(seen), make_layout(product_each(shape(tile)))));
  if (threadIdx.x == 0) {
    auto part = store.get_slice(0);
    copy(store, part.partition_S(tile),
         part.partition_D(store.get_tma_tensor(product_each(shape(tile)))));
    tma_store_arrive();
    tma_store_wait<0>();
  }
}

// `sizes` starts from the contiguous axis. Gaps between the strides keep CuTe from merging axes.
template <typename Atom, typename Sizes>
int launch_box_copy(Sizes sizes, half_t* from, half_t* to, half_t* seen) {
  const auto strides = take<0, rank(Sizes{})>(make_stride(_1{}, 128, 2048, 8192, 32768));
  const auto tile = tile_to_shape(Atom{}, sizes);
  const auto map = [&](auto operation, half_t* data) {
    return make_tma_copy(operation, make_tensor(make_gmem_ptr(data), sizes, strides), tile);
  };
  box_copy<remove_cvref_t<decltype(tile)>>
      <<<1, 128>>>(map(SM90_TMA_LOAD{}, from), map(SM90_TMA_STORE{}, to), seen);
  return cudaGetLastError();
}

// Adds 256 floats to `to`, and copies them to `seen`, in runs of bytes.
__global__ void run_copy(const float* from, float* to, float* seen) {
  __shared__ alignas(16) float data[256];
  __shared__ uint64_t arrived;
  initialize_barrier(arrived);
  set_barrier_transaction_bytes(arrived, sizeof data);
  SM90_BULK_COPY_G2S::copy(from, &arrived, data, sizeof data);
  wait_barrier(arrived, 0);
  SM90_BULK_COPY_S2G::copy(data, seen, sizeof data);
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 1024;" ::"l"(to),
      "r"(cast_smem_ptr_to_uint(data)));
  tma_store_arrive();
  tma_store_wait<0>();
}

}  // namespace calibration

using namespace calibration;

#define GEMM(name, ...) \
  extern "C" int name(void* a, void* b, float* c) { return launch(__VA_ARGS__, a, b, c); }

GEMM(mma_f16, warp_gemm<SM80_16x8x16_F32F16F16F32_TN, half_t>)
GEMM(mma_bf16, warp_gemm<SM80_16x8x16_F32BF16BF16F32_TN, bfloat16_t>)
GEMM(mma_k8, warp_gemm<SM80_16x8x8_F32F16F16F32_TN, half_t>)

GEMM(staged_x1, staged_gemm<SM75_U32x1_LDSM_N, SM90_U32x1_STSM_N, LayoutRight>)
GEMM(staged_x2, staged_gemm<SM75_U32x2_LDSM_N, SM90_U32x2_STSM_N, LayoutRight>)
GEMM(staged_x4, staged_gemm<SM75_U32x4_LDSM_N, SM90_U32x4_STSM_N, LayoutRight>)
GEMM(staged_x1_trans, staged_gemm<SM75_U16x2_LDSM_T, SM90_U16x2_STSM_T, LayoutLeft>)
GEMM(staged_x2_trans, staged_gemm<SM75_U16x4_LDSM_T, SM90_U16x4_STSM_T, LayoutLeft>)
GEMM(staged_x4_trans, staged_gemm<SM75_U16x8_LDSM_T, SM90_U16x8_STSM_T, LayoutLeft>)

#define WGMMA(major, swizzle)                         \
  GEMM(wgmma_##major##_##swizzle,                     \
       warpgroup_gemm<FromShared<GMMA::Major::major>, \
                      GMMA::Layout_##major##_##swizzle##_Atom<half_t>, false>)

WGMMA(K, INTER)
WGMMA(K, SW32)
WGMMA(K, SW64)
WGMMA(K, SW128)
WGMMA(MN, INTER)
WGMMA(MN, SW32)
WGMMA(MN, SW64)
WGMMA(MN, SW128)
GEMM(wgmma_registers,
     warpgroup_gemm<FromRegisters<GMMA::Major::MN>, GMMA::Layout_MN_SW128_Atom<half_t>, true>)

#define BOX(name, atom, ...)                                                                      \
  extern "C" int name(half_t* from, half_t* to, half_t* seen) {                                   \
    return launch_box_copy<GMMA::Layout_MN_##atom##_Atom<half_t>>(Shape<__VA_ARGS__>{}, from, to, \
                                                                  seen);                          \
  }

BOX(box_2d, INTER, _8, _8)
BOX(box_3d, SW32, _16, _8, _2)
BOX(box_4d, SW64, _32, _8, _3, _2)
BOX(box_5d, SW128, _64, _8, _2, _3, _2)

extern "C" int run_of_bytes(float* from, float* to, float* seen) {
  run_copy<<<1, 1>>>(from, to, seen);
  return cudaGetLastError();
}
