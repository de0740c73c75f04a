"""The host time of one forward call, up to the launch, beside the least that autograd allows.

    python -m bench.host_time

Each backend's own launch code runs on small CPU tensors, against a driver that describes an A100
and whose launches do nothing. So this needs no GPU, and leaves out only the launch:
the call of a compiled Triton kernel on its grid, or of the extension's `forward`.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import packattn
from packattn.backends import BACKENDS, gpu
from packattn.backends.cuda import extension
from packattn.bench import results, timer

CALLS = 200  # in each sample


class Minimal(torch.autograd.Function):
    """Allocates the same outputs, and saves what any attention has to."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(q)
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
        ctx.save_for_backward(q, k, v, offsets, out, lse)
        return out, lse


class _Driver(gpu.Driver):
    A100 = gpu.Gpu("A100", "sm_80", multiprocessors=108, shared_memory=166_912)

    def describe(self, device: torch.device) -> gpu.Gpu:
        return self.A100

    def stream(self, device: torch.device) -> int:
        return 0


def _nothing(*arguments: object) -> None:
    pass


class _TritonDriver:
    """Compiles for real, and then neither loads nor launches."""

    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=_nothing,
        get_device_properties=lambda _: {"max_shared_mem": _Driver.A100.shared_memory},
    )

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        return _nothing

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 80, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def _leave_out_launches() -> None:
    """For the rest of the process, since Triton keeps each kernel's launcher."""
    gpu.driver = _Driver()
    triton.runtime.driver.set_active(_TritonDriver())
    CompiledKernel.__getitem__ = lambda kernel, grid: _nothing
    if extension.why_missing() is None:
        extension.load().Call.forward = _nothing
        extension.load().driver_version = lambda: extension.load().CUDA_VERSION


def measure(seconds: float) -> dict[str, float]:
    """Seconds a call. The offsets are a `Layout`, built once for the batch, as the docs advise."""
    q, k, v = (torch.zeros(64, n, 128, dtype=torch.bfloat16).requires_grad_() for n in (4, 1, 1))
    layout = packattn.Layout.from_lengths([20, 44])
    offsets = layout.cu_seqlens

    def repeated(call: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(CALLS):
                call()

        return run

    _leave_out_launches()
    tasks = {"minimal": repeated(partial(Minimal.apply, q, k, v, offsets))}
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
    for name, value in seconds.items():
        print(f"{name:8} {value * 1e6:6.1f} µs  {value / seconds['minimal']:4.1f} x")
    if arguments.json:
        results.write(arguments.json, result)


if __name__ == "__main__":
    main()
