"""The host time of one forward call, up to the launch, beside the least that autograd allows.

    python -m bench.host_time

Each backend's own launch code runs on small CPU tensors, against a stand-in driver for an A100. So
this needs no GPU, and leaves out only the launch itself: the call of a compiled Triton kernel on
its grid, or of the extension's `forward`.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

import emulator
import packattn
from packattn import tables
from packattn.backends import BACKENDS
from packattn.backends.cuda import extension
from packattn.bench import results, timer

CALLS = 200  # in each sample


class MinimalAttention(torch.autograd.Function):
    """The floor: it allocates the same outputs, and saves what any attention must."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(q)
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
        ctx.save_for_backward(q, k, v, cu_seqlens, out, lse)
        return out, lse


def _nothing(*arguments: object) -> None:
    pass


def _no_launcher(kernel: object, grid: object) -> Callable[..., None]:
    return _nothing


@contextmanager
def _no_launches() -> Iterator[None]:
    """Patches with plain functions, since the call of a `Mock` would be timed too."""
    with ExitStack() as stack:
        stack.enter_context(emulator.compile_only("sm_80"))
        stack.enter_context(mock.patch.object(CompiledKernel, "__getitem__", _no_launcher))
        if extension.why_missing() is None:
            module = extension.load()
            stack.enter_context(mock.patch.object(module.CudaCall, "forward", _nothing))
            stack.enter_context(
                mock.patch.multiple(module, driver_version=lambda: module.CUDA_VERSION)
            )
        yield


@_no_launches()
def measure(seconds: float) -> dict[str, float]:
    """Seconds per call. The `Layout` is built once for the batch, as the docs advise."""
    q, k, v = (torch.zeros(64, n, 128, dtype=torch.bfloat16).requires_grad_() for n in (4, 1, 1))
    layout = packattn.Layout.from_lengths([20, 44])

    def repeated(call: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(CALLS):
                call()

        return run

    tasks = {"minimal": repeated(partial(MinimalAttention.apply, q, k, v, layout.cu_seqlens))}
    for name in "triton", "cuda":
        if reason := BACKENDS[name].why_unusable(q.device):
            print(f"{name} is left out: {reason}")
        else:
            tasks[name] = repeated(partial(packattn.attention, q, k, v, layout, backend=name))
    timings = timer.measure(tasks, q.device, seconds=seconds, cold=False, clock=time.thread_time)
    return {name: timing.median / CALLS for name, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    result = results.start("host time", "measured", torch.device("cpu"))
    result["seconds"] = seconds = measure(arguments.seconds)
    print(results.describe(result))
    floor = seconds["minimal"]
    rows = [[name, f"{s * 1e6:.1f} µs", f"{s / floor:.1f} x"] for name, s in seconds.items()]
    print(tables.aligned(rows))
    if arguments.json:
        results.write(arguments.json, result)


if __name__ == "__main__":
    main()
