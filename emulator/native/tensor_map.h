// Tensor maps: their bits, and the order that their changes on the device must keep.
#pragma once

#include <cstdint>
#include <map>

namespace emulator {

// NVIDIA does not document the bits. But the host code that CuTe DSL generates writes them without
// the driver, and its kernels copy just these 64 bytes of the 128, so the emulator follows it.
// Also in tensor_map.py.
struct TensorMap {
  uint64_t base;
  uint32_t is_im2col : 1, version : 3, last_axis : 3, format : 4, interleave : 2, swizzle : 2;
  uint32_t fills_with_nan : 1, rounds_to_tf32 : 1, l2_promotion : 2, : 2, is_large : 1, zero : 10;
  uint32_t low_strides[4], high_strides;  // from axis 1 on, in 16 bytes: 32 bits, and 4 above them
  uint32_t last_index[5];
  uint32_t element_strides : 24, last_in_row : 8;  // each stride less 1; of the box
  uint8_t last_in_box[4];                          // from axis 1 on
  uint32_t unused;

  int rank() const { return last_axis + 1; }
  uint32_t span() const { return 16 << swizzle; }
  uint64_t size(int axis) const { return last_index[axis] + uint64_t{1}; }
  int box(int axis) const { return 1 + (axis ? last_in_box[axis - 1] : last_in_row); }

  // In bytes. Axis 0 is dense, and has none.
  uint64_t stride(int axis) const {
    return (uint64_t{high_strides >> 4 * (axis - 1) & 15} << 32 | low_strides[axis - 1]) * 16;
  }
  void set_stride(int axis, uint64_t bytes) {
    const int shift = 4 * (axis - 1);
    low_strides[axis - 1] = bytes / 16;
    high_strides = (high_strides & ~(15u << shift)) | bytes >> 36 << shift;
  }
};
static_assert(sizeof(TensorMap) == 64);

// The maps that a block has changed with tensormap.replace, by address. TMA may not use one until
// the warp that changed it has released it with a proxy fence, and another fence has acquired it.
struct MapChange {
  int warp;
  bool is_released;
};
using MapChanges = std::map<uint64_t, MapChange>;

struct Type;
struct Warp;

// The map that a TMA copy with `rank` coordinates names. Throws a Fault if it may not use it.
TensorMap read_map(Warp& w, int lane, uint64_t address, int rank);
Type element_type(const TensorMap& map);

}  // namespace emulator
