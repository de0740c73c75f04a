// Loads, stores and asynchronous copies. Shared memory is named by 32-bit addresses and reached
// only through volatile statements, which keep their order among themselves and against barriers.
// A `kOffset` is added to the address, in bytes, by the instruction itself.
#pragma once

#include "ptx/warp.cuh"

namespace packattn::ptx {

PACKATTN_DEVICE uint32_t dynamic_shared_memory() {
  extern __shared__ __align__(1024) char shared_memory[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory));
}

// Starts a copy of 16 bytes that bypasses L1. Unless `predicate`, it only writes zeros.
template <int kSharedOffset = 0, int kGlobalOffset = 0>
PACKATTN_DEVICE void cp_async(uint32_t shared, const void* global, bool predicate) {
  asm volatile("cp.async.cg.shared.global [%0+%3], [%1+%4], 16, %2;" ::"r"(shared), "l"(global),
               "r"(predicate ? 16 : 0), "n"(kSharedOffset), "n"(kGlobalOffset));
}

// Closes this thread's current group of copies.
PACKATTN_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Waits for all but this thread's `kPending` latest groups. Another thread that reads the data
// needs a barrier as well.
template <int kPending>
PACKATTN_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

PACKATTN_DEVICE uint32_t load_shared_4(uint32_t address) {
  uint32_t x;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address));
  return x;
}

template <int kOffset = 0>
PACKATTN_DEVICE uint4 load_shared_16(uint32_t address) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address), "n"(kOffset));
  return x;
}

template <int kOffset = 0>
PACKATTN_DEVICE void store_shared_4(uint32_t address, uint32_t x) {
  asm volatile("st.shared.b32 [%0+%2], %1;" ::"r"(address), "r"(x), "n"(kOffset));
}

PACKATTN_DEVICE void store_shared_16(uint32_t address, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w));
}

PACKATTN_DEVICE float load_global_4(const float* address) {
  float x;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(x) : "l"(address));
  return x;
}

// These four global accesses take a predicate, so that a document's end costs no divergent branch.
PACKATTN_DEVICE float load_global_4(const float* address, bool predicate, float otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
               : "+f"(otherwise)
               : "l"(address), "r"(int{predicate}));
  return otherwise;
}

PACKATTN_DEVICE uint4 load_global_16(const void* address, bool predicate) {
  uint4 x{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(address), "r"(int{predicate}));
  return x;
}

PACKATTN_DEVICE void store_global_4(float* address, float x, bool predicate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(address),
               "f"(x), "r"(int{predicate}));
}

PACKATTN_DEVICE void store_global_16(void* address, uint4 x, bool predicate = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          address),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int{predicate}));
}

// `address + count * stride` in one instruction. The optimiser would take the sum apart, and add
// its terms again in 64 bits for every access.
PACKATTN_DEVICE char* advance(const char* address, uint32_t count, uint32_t stride) {
  char* sum;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(sum) : "r"(count), "r"(stride), "l"(address));
  return sum;
}

// An atomic addition that returns nothing, so nothing waits for it.
template <int kOffset = 0>
PACKATTN_DEVICE void atomic_add(float* address, float x) {
  asm volatile("red.global.add.f32 [%0+%2], %1;" ::"l"(address), "f"(x), "n"(kOffset));
}

}  // namespace packattn::ptx
