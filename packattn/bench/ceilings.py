"""The roofline: how fast this device copies and multiplies, measured in the same run."""

from __future__ import annotations

from typing import NamedTuple

import torch

from packattn.bench import timer
from packattn.bench.case import Cost


class Ceilings(NamedTuple):
    bytes_per_second: float  # read plus written, in a large copy
    flops_per_second: float  # in a large square matmul

    def floor(self, cost: Cost) -> float:
        """The seconds that `cost` takes at the tighter of the two ceilings."""
        return max(cost.bytes / self.bytes_per_second, cost.flops / self.flops_per_second)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    size, side = (1 << 29, 8192) if device.type == "cuda" else (1 << 27, 1024)
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    # Random values, because a GPU multiplies zeros at less power and so at a higher clock.
    a, b, product = torch.randn(3, side, side, device=device).to(dtype)
    tasks = {
        "copy": lambda: target.copy_(source),
        "matmul": lambda: torch.mm(a, b.T, out=product),
    }
    timings = timer.measure(tasks, device, seconds=0.5)
    return Ceilings(2 * size / timings["copy"].median, 2 * side**3 / timings["matmul"].median)
