"""Time the emulator on one forward and backward pass. This says nothing of a GPU's speed.

    python -m bench.emulator_speed --backend triton cuda

It exits with 1 if a pass takes longer than the budget.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from contextlib import nullcontext

import torch

import emulator
import packattn
from emulator import extension
from emulator.targets import TARGETS
from packattn import tables

# One causal document, which is the most work that this many tokens can be.
TOKENS, HEADS, HEAD_DIM = 1024, 4, 128
BUDGET_SECONDS = 10
REPEATS = 3


def time_pass(backend: str, arch: str) -> tuple[float, int]:
    """The median seconds of processor time once everything is compiled, and the instructions."""
    shape = TOKENS, HEADS, HEAD_DIM
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    seconds = []
    with emulator.gpu(arch) as gpu, extension.installed() if backend == "cuda" else nullcontext():
        for _ in range(1 + REPEATS):
            gpu.launches.clear()
            start = time.process_time()
            out = packattn.attention(q, k, v, [0, TOKENS], backend=backend)
            torch.autograd.grad(out, (q, k, v), out)
            seconds.append(time.process_time() - start)
    return statistics.median(seconds[1:]), sum(launch.instructions for launch in gpu.launches)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", choices=["triton", "cuda"], default=["triton"])
    parser.add_argument("--arch", nargs="+", choices=TARGETS, default=["sm_80", "sm_90"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{TOKENS} tokens, {HEADS} heads of dim {HEAD_DIM}; the budget is {BUDGET_SECONDS} s")
    slowest = 0.0
    for backend, arch in itertools.product(args.backend, args.arch):
        seconds, instructions = time_pass(backend, arch)
        cells = backend, arch, f"{seconds:.2f} s", f"{instructions / 1e6:.1f} M warp instructions"
        print(tables.row(cells, (6, 5, 8, 26), left=2))
        slowest = max(slowest, seconds)
    return int(slowest > BUDGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
