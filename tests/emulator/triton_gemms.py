"""Plain GEMMs in Triton. Every layout, descriptor and barrier in them is the compiler's.

The inputs are small integers, so each GEMM is exact and must match torch's to the bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import emulator


@triton.jit
def loaded_gemm(
    a, b, c, depth, a_m, a_k, b_k, b_n, c_m,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A_IN_REGISTERS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        k = start + tl.arange(0, K)
        left = tl.load(a + rows * a_m + k[None, :] * a_k, k[None, :] < depth, 0)
        right = tl.load(b + k[:, None] * b_k + columns * b_n, k[:, None] < depth, 0)
        if A_IN_REGISTERS:  # the result of one GEMM is the A of the next
            identity = tl.arange(0, K)[:, None] == tl.arange(0, K)[None, :]
            left = tl.dot(left, identity.to(left.dtype)).to(left.dtype)
        total = tl.dot(left, right, total)
    tl.store(c + rows * c_m + columns, total.to(c.dtype.element_ty))


@triton.jit
def tma_gemm(
    a, b, c, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, K):
        left = a.load([k, row]).T if A_TRANSPOSED else a.load([row, k])
        right = b.load([column, k]).T if B_TRANSPOSED else b.load([k, column])
        total = tl.dot(left, right, total)
    if ADDS:
        c.atomic_add([row, column], total.to(c.dtype))
    else:
        c.store([row, column], total.to(c.dtype))


class Gemm(NamedTuple):
    arch: str
    feed: str  # "loads", "registers" (for A), "tma" or "tma-add"
    dtype: torch.dtype
    tile: tuple[int, int, int]  # M, N, K
    transposed: str = ""  # "A", "B" or both: which operands lie column by column
    warps: int = 4
    stages: int = 3

    def __str__(self):
        dtype, tile = str(self.dtype).removeprefix("torch."), "x".join(map(str, self.tile))
        return "-".join(filter(None, (self.arch, self.feed, dtype, tile, self.transposed)))

    def run(self):
        """The emulated result, the right one, and the launch."""
        m, n, k = self.tile
        uses_tma = self.feed.startswith("tma")
        # More steps than stages, and a ragged last one. TMA also clips the edges of the result.
        rows, columns, depth = 2 * m - 8 * uses_tma, 2 * n - 8 * uses_tma, 4 * k + 16
        a = operand(rows, depth, self.dtype, "A" in self.transposed)
        b = operand(depth, columns, self.dtype, "B" in self.transposed)
        c = operand(rows, columns, torch.float32 if self.feed == "tma-add" else self.dtype, False)
        expected = (a.double() @ b.double() + c * (self.feed == "tma-add")).to(c.dtype)
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        with emulator.gpu(self.arch) as gpu:
            if uses_tma:
                maps = _descriptor(a, [m, k]), _descriptor(b, [k, n]), _descriptor(c, [m, n])
                flags = "A" in self.transposed, "B" in self.transposed, self.feed == "tma-add"
                tma_gemm[2, 2](*maps, depth, m, n, k, *flags, **options)
            else:
                strides = *a.stride(), *b.stride(), c.stride(0)
                in_registers = self.feed == "registers"
                loaded_gemm[2, 2](a, b, c, depth, *strides, m, n, k, in_registers, **options)
        return c, expected, gpu.launches[0]


def operand(rows, columns, dtype, transposed):
    generator = torch.Generator().manual_seed(rows + 1000 * columns + transposed)
    x = torch.randint(-4, 5, (rows, columns), generator=generator).to(dtype)
    return x.T.contiguous().T if transposed else x


def _descriptor(x, box):
    if x.stride(1) == 1:
        return TensorDescriptor.from_tensor(x, box)
    return TensorDescriptor.from_tensor(x.T, box[::-1])


BF16, FP16 = torch.bfloat16, torch.float16

# The tile's extent along an operand's contiguous axis sets its swizzle: 16, 32 or 64 elements.
GEMMS = [
    Gemm("sm_80", "loads", BF16, (64, 64, 32)),
    Gemm("sm_80", "loads", FP16, (64, 32, 64), "AB"),
    Gemm("sm_80", "loads", FP16, (16, 16, 16), "B", warps=2, stages=1),
    Gemm("sm_80", "loads", BF16, (16, 32, 16), "A", stages=1),
    Gemm("sm_80", "registers", BF16, (64, 32, 32), "B"),
    Gemm("sm_89", "registers", FP16, (32, 64, 32), warps=2),
    Gemm("sm_90", "loads", BF16, (64, 128, 64)),
    Gemm("sm_90", "loads", FP16, (128, 64, 64), "AB", warps=8),
    Gemm("sm_90", "loads", FP16, (64, 32, 32), stages=1),
    Gemm("sm_90", "loads", BF16, (64, 64, 32), "B"),
    Gemm("sm_90", "loads", BF16, (64, 16, 16), "A"),
    Gemm("sm_90", "loads", FP16, (64, 32, 16), "B"),
    Gemm("sm_90", "registers", BF16, (64, 64, 64)),
    Gemm("sm_90", "registers", FP16, (64, 128, 32), "B"),
    Gemm("sm_90", "tma", BF16, (128, 128, 64), "B", warps=8),
    Gemm("sm_90", "tma", FP16, (64, 32, 32), "A"),
    Gemm("sm_90", "tma", BF16, (64, 16, 16)),
    Gemm("sm_90", "tma-add", FP16, (64, 64, 64), "AB"),
]
