// The instructions of sm_90a that a warpgroup, four aligned warps, executes together.
#pragma once

#include "ptx/mma.cuh"

namespace packattn::ptx {

// setmaxnreg: a warpgroup frees registers, or takes freed ones. The count is per thread.
template <int kCount>
PACKATTN_DEVICE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
PACKATTN_DEVICE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The inverse of `ldmatrix`.
PACKATTN_DEVICE void stmatrix(uint32_t address, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.x[0]), "r"(f.x[1]), "r"(f.x[2]), "r"(f.x[3]));
}

// Must come between any other access to a register and a wgmma that uses it.
PACKATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

PACKATTN_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the `kPending` latest groups.
template <int kPending>
PACKATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler assumes that a wgmma has finished once it is issued. These emit nothing, but keep it
// from moving arithmetic on a register across a fence or a wait.
PACKATTN_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
PACKATTN_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)); }

// The matrix descriptor of an operand in shared memory, as two words. The operand is K-major, or
// MN-major if `kTransposed`.
template <bool kTransposed>
struct SmemDescriptor {
  uint32_t low, high;

  PACKATTN_DEVICE uint64_t bits() const {
    uint64_t both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }
};

// Inline assembly numbers its operands, outputs first. So each width has its list of accumulators,
// and the numbers of the seven inputs that may follow them.
// clang-format off
#define PACKATTN_D16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PACKATTN_D32 PACKATTN_D16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PACKATTN_D64 PACKATTN_D32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define PACKATTN_F8(i) "+f"(d[i].x[0]), "+f"(d[i].x[1]), "+f"(d[i].x[2]), "+f"(d[i].x[3]), \
                       "+f"(d[i].x[4]), "+f"(d[i].x[5]), "+f"(d[i].x[6]), "+f"(d[i].x[7])
#define PACKATTN_F16 PACKATTN_F8(0), PACKATTN_F8(1)
#define PACKATTN_F32 PACKATTN_F16, PACKATTN_F8(2), PACKATTN_F8(3)
#define PACKATTN_F64 PACKATTN_F32, PACKATTN_F8(4), PACKATTN_F8(5), PACKATTN_F8(6), PACKATTN_F8(7)

#define PACKATTN_BY_WIDTH(form, type)                                           \
  if constexpr (kFrags == 2) form(type, 32, 16, 16, 17, 18, 19, 20, 21, 22);   \
  if constexpr (kFrags == 4) form(type, 64, 32, 32, 33, 34, 35, 36, 37, 38);   \
  if constexpr (kFrags == 8) form(type, 128, 64, 64, 65, 66, 67, 68, 69, 70)

#define PACKATTN_WGMMA(form)                                                    \
  static_assert(kFrags == 2 || kFrags == 4 || kFrags == 8);                  \
  if constexpr (kElement == Element::kBf16) {                                   \
    PACKATTN_BY_WIDTH(form, "bf16");                                            \
  } else {                                                                      \
    PACKATTN_BY_WIDTH(form, "f16");                                             \
  }

#define PACKATTN_OPENING(type, n, count, accumulate)                                  \
  "{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;\n"                             \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" PACKATTN_D##count "}, "

#define PACKATTN_FROM_SHARED(type, n, count, i0, i1, i2, i3, i4, i5, i6)        \
  asm volatile(PACKATTN_OPENING(type, n, count, i0)                             \
               "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4 "; }"             \
               : PACKATTN_F##count                                              \
               : "r"(int{accumulate}), "l"(a.bits()), "l"(b.bits()),                  \
                 "n"(int{kTransposeA}), "n"(int{kTransposeB}))

#define PACKATTN_FROM_REGISTERS(type, n, count, i0, i1, i2, i3, i4, i5, i6)     \
  asm volatile(PACKATTN_OPENING(type, n, count, i0)                             \
               "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6 "; }" \
               : PACKATTN_F##count                                              \
               : "r"(int{accumulate}), "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), \
                 "l"(b.bits()), "n"(int{kTransposeB}))
// clang-format on

// Issues d = a b, or d += a b if `accumulate`, with M = 64 and K = 16. Warp w has rows 16w to 16w +
// 16 of d, and of a if that is in registers. Each entry of `d` is 16 columns, in `x[8]`.
template <Element kElement, typename Accumulator, int kFrags, bool kTransposeA, bool kTransposeB>
PACKATTN_DEVICE void wgmma(Accumulator (&d)[kFrags], SmemDescriptor<kTransposeA> a,
                           SmemDescriptor<kTransposeB> b, bool accumulate) {
  PACKATTN_WGMMA(PACKATTN_FROM_SHARED)
}

template <Element kElement, typename Accumulator, int kFrags, bool kTransposeB>
PACKATTN_DEVICE void wgmma(Accumulator (&d)[kFrags], const Fragment& a,
                           SmemDescriptor<kTransposeB> b, bool accumulate) {
  PACKATTN_WGMMA(PACKATTN_FROM_REGISTERS)
}

#undef PACKATTN_D16
#undef PACKATTN_D32
#undef PACKATTN_D64
#undef PACKATTN_F8
#undef PACKATTN_F16
#undef PACKATTN_F32
#undef PACKATTN_F64
#undef PACKATTN_BY_WIDTH
#undef PACKATTN_WGMMA
#undef PACKATTN_OPENING
#undef PACKATTN_FROM_SHARED
#undef PACKATTN_FROM_REGISTERS

}  // namespace packattn::ptx
