#include "sm90/tensor_map.h"

#include <array>

#include "common/status.h"

namespace packattn::sm90 {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Looked up at run time and not linked, so that the module loads on a machine with no driver.
Encode find_encoder() {
  constexpr char kName[] = "cuTensorMapEncodeTiled";
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault, &found),
        "ask the driver for tensor maps");
#else
  check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault, &found),
        "ask the driver for tensor maps");
#endif
  if (found != cudaDriverEntryPointSuccess || !function) {
    throw std::runtime_error(std::string("packattn needs a driver that has ") + kName);
  }
  return reinterpret_cast<Encode>(function);
}

struct TensorMapAxis {
  int64_t size, stride;  // the stride counts bytes, and the first axis is dense
  int box;
  bool is_repeat = false;  // whether it only steps through memory that another axis spans
};

// Drivers can set bit 21 of the second word for a tensor under 128 KB that is not dense, and TMA
// may then fault. NVIDIA's release notes say to clear it. A repeated axis makes a tensor look
// larger than it is to any driver, so the real extent decides, and the driver's version does not.
template <size_t kRank>
void fix_small_tensor_map(CUtensorMap& map, const TensorMapAxis (&axes)[kRank]) {
  int64_t extent = axes[0].stride;
  for (const TensorMapAxis& axis : axes) {
    extent += axis.is_repeat ? 0 : (axis.size - 1) * axis.stride;
  }
  if (extent < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << 21);
}

template <size_t kRank>
CUtensorMap encode(CUtensorMapDataType type, const void* data, const TensorMapAxis (&axes)[kRank],
                   CUtensorMapSwizzle swizzle) {
  static const Encode encoder = find_encoder();
  std::array<cuuint64_t, kRank> sizes, strides;
  std::array<cuuint32_t, kRank> box, steps;
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size, strides[i] = axes[i].stride, box[i] = axes[i].box, steps[i] = 1;
  }
  CUtensorMap map;
  const CUresult status =
      encoder(&map, type, kRank, const_cast<void*>(data), sizes.data(), strides.data() + 1,
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("packattn could not encode a tensor map: driver error " +
                             std::to_string(status));
  }
  fix_small_tensor_map(map, axes);
  return map;
}

}  // namespace

CUtensorMap make_input_map(const AttentionParams& params, const StridedTensor& x, int heads,
                           int box_heads, int box_tokens) {
  // An axis of size 1 comes with a stride of 0. The driver's manual does not say that it takes one.
  const auto stride = [&](int size, int64_t bytes) {
    return size > 1 ? bytes : int64_t{params.head_dim} * kElementBytes;
  };
  const int length = params.row_length.value, rows = params.tokens / length;
  const TensorMapAxis axes[] = {{params.head_dim, kElementBytes, 64},
                                {heads, stride(heads, x.head_stride), box_heads},
                                {box_tokens, stride(length, x.token_stride), box_tokens, true},
                                {length, stride(length, x.token_stride), 1},
                                {rows, stride(rows, x.batch_stride), 1}};
  const bool is_bf16 = params.element == Element::kBf16;
  return encode(is_bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                x.data, axes, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap make_matrix_map(float* data, int64_t rows, int columns, int box_rows) {
  constexpr int64_t kFloat = sizeof(float);
  const TensorMapAxis axes[] = {{columns, kFloat, columns}, {rows, columns * kFloat, box_rows}};
  return encode(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, data, axes, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace packattn::sm90
