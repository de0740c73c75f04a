"""Reductions, scans and library functions in Triton, whose shuffles and atomics it lays out."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import emulator


@triton.jit
def statistics(x, integers, reals, totals, counters, N: tl.constexpr):
    i = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * N + i)
    integers += tl.program_id(0) * 5 * N + i
    tl.store(integers, tl.cumsum(row))
    tl.store(integers + N, row - tl.max(row))
    tl.store(integers + 2 * N, row - tl.min(row))
    tl.store(integers + 3 * N, row - tl.sum(row))
    tl.store(integers + 4 * N, tl.flip(row, 0))

    real = row.to(tl.float32) / 16
    weights = tl.exp(real - tl.max(real))
    reals += tl.program_id(0) * 3 * N + i
    tl.store(reals, weights / tl.sum(weights))
    tl.store(reals + N, libdevice.tanh(real))
    tl.store(reals + 2 * N, tl.log(1 + real * real))
    tl.atomic_add(totals + i, real, sem="relaxed")

    tl.atomic_add(counters, 1, sem="release")
    rank = tl.atomic_add(counters + 1, 1, sem="acq_rel")
    tl.store(counters + 3 + rank, rank + tl.atomic_max(counters + 2, 0, sem="acquire"))


def run(arch):
    """Pairs of an emulated result and torch's, and the launch."""
    x = torch.randint(-50, 50, (3, 128), generator=torch.Generator().manual_seed(0)).int()
    integers, reals, totals = x.new_zeros(3, 5, 128), torch.zeros(3, 3, 128), torch.zeros(128)
    counters = torch.tensor([0, 0, 7, 0, 0, 0], dtype=torch.int32)
    with emulator.gpu(arch) as gpu:
        statistics[3,](x, integers, reals, totals, counters, 128, enable_fp_fusion=True)
    centred = [x - f(x, 1, keepdim=True) for f in (torch.amax, torch.amin, torch.sum)]
    real = x / 16
    pairs = (
        (integers, torch.stack([x.cumsum(1), *centred, x.flip(1)], 1).int()),
        (reals, torch.stack([real.softmax(1), real.tanh(), real.square().log1p()], 1)),
        (totals, real.sum(0)),
        (counters, counters.new_tensor([3, 3, 7, 7, 8, 9])),
    )
    return pairs, gpu.launches[0]
