"""The host time of a layer, forward and backward, beside the least that autograd allows.

    python -m bench.host_time

All of the host path runs: the checks, autograd, the allocations, Triton's launcher, the extension
and its tensor maps. Only the CUDA driver is replaced, by one that counts its calls, so this needs
no GPU. A sample is the layers of one model, chained, and then one backward through them all. So
the start of autograd's engine, which a model pays once, does not dilute the comparison.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import packattn
from bench import null_driver
from packattn import tables
from packattn.backends.cuda.compiler import BuildError
from packattn.bench import options, results, timer, workloads

# Qwen2.5-0.5B on 4,096 tokens, whose kernels are short enough for the host to bound it.
LAYERS, HEADS, KV_HEADS, HEAD_DIM, TOKENS = 24, 14, 2, 64, 4096
BACKENDS = "triton", "cuda"
PASSES = "forward", "backward"

# glibc then keeps freed memory, as torch's allocator does on a GPU, and makes no system call.
_CACHING_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class MinimalAttention(torch.autograd.Function):
    """The floor: it allocates the same results, and saves what any attention must."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(q), q.new_empty(HEADS, TOKENS, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, cu_seqlens, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: None) -> tuple[Tensor | None, ...]:
        q, k, v, *_ = ctx.saved_tensors
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), None


class Stack:
    """Layers of attention alone. Each one's output is the next one's q, so no other op runs."""

    def __init__(self, backend: str) -> None:
        def leaf(heads: int) -> Tensor:
            return torch.empty(TOKENS, heads, HEAD_DIM, dtype=torch.bfloat16, requires_grad=True)

        self._backend, self._q, self._d_out = backend, leaf(HEADS), leaf(HEADS).detach()
        self._layers = [(leaf(KV_HEADS), leaf(KV_HEADS)) for _ in range(LAYERS)]
        self._leaves = [self._q, *(x for layer in self._layers for x in layer)]
        self._position_ids = torch.cat([*map(torch.arange, workloads.draw("gsm8k", TOKENS))])

    def next_batch(self) -> Any:
        """A new `Layout`, so that the work which only a batch's first layer does is timed too."""
        layout = packattn.Layout.from_position_ids(self._position_ids)
        return layout.cu_seqlens if self._backend == "minimal" else layout

    def forward(self, boundaries: Any) -> Tensor:
        x, backend = self._q, self._backend
        for k, v in self._layers:
            if backend == "minimal":
                x, _ = MinimalAttention.apply(x, k, v, boundaries)  # type: ignore[no-untyped-call]
            else:
                x = packattn.attention(x, k, v, boundaries, backend=backend)
        return x

    def next_output(self) -> Tensor:
        return self.forward(self.next_batch())

    def backward(self, out: Tensor) -> object:
        return torch.autograd.grad(out, self._leaves, self._d_out)


def measure(stacks: dict[str, Stack], seconds: float) -> dict[tuple[str, str], float]:
    """Seconds of CPU time for a layer, by contender and pass."""
    tasks: dict[tuple[str, str], timer.Task] = {}
    for name, stack in stacks.items():
        tasks[name, "forward"] = timer.Staged(stack.next_batch, stack.forward)
        tasks[name, "backward"] = timer.Staged(stack.next_output, stack.backward)
    cpu = torch.device("cpu")
    timings = timer.measure(tasks, cpu, seconds=seconds, cold=False, clock=time.thread_time)
    return {key: timing.median / LAYERS for key, timing in timings.items()}


def count_driver_calls(stack: Stack) -> dict[str, dict[str, float]]:
    """For a layer of a warm `stack`, by pass and function."""

    def counted(step: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
        before, result = null_driver.calls(), step()
        return result, {
            name: n / LAYERS for name, n in sorted((null_driver.calls() - before).items())
        }

    out, forward = counted(stack.next_output)
    return {"forward": forward, "backward": counted(partial(stack.backward, out))[1]}


def report(result: dict[str, Any]) -> str:
    forward, backward = result["seconds"], result["backward_seconds"]
    floor = forward["minimal"] + backward["minimal"]
    times = [["µs a layer", *PASSES, "both", "relative"]]
    for name in forward:
        both = forward[name] + backward[name]
        cells = (f"{seconds * 1e6:.1f}" for seconds in (forward[name], backward[name], both))
        times.append([name, *cells, f"{both / floor:.2f}"])
    calls = [["Left out", "", *PASSES]]
    for name, passes in result["driver_calls"].items():
        for function in sorted({*passes["forward"], *passes["backward"]}):
            calls.append([name, function, *(f"{passes[p].get(function, 0):g}" for p in PASSES)])
    return f"{tables.aligned(times)}\n\n{tables.aligned(calls, left=2)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", choices=("sm_80", "sm_90"), default="sm_90")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--seconds", type=options.seconds, default=3.0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.json:
        results.require_writable(arguments.json)

    # The loader and malloc read these only as a process starts.
    needed = null_driver.environment() | _CACHING_MALLOC
    if not needed.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | needed)

    result = results.start("host time", "measured", torch.device("cpu"))
    print(results.describe(result), flush=True)
    null_driver.install(arguments.arch)
    backends = arguments.backends
    if "cuda" in backends:
        try:
            null_driver.install_extension()
        except BuildError as error:
            print(f"cuda is left out: {error}")
            backends = [name for name in backends if name != "cuda"]
    stacks = {name: Stack(name) for name in ("minimal", *backends)}
    seconds = measure(stacks, arguments.seconds)
    result.update(
        arch=arguments.arch,
        seconds={name: seconds[name, "forward"] for name in stacks},
        backward_seconds={name: seconds[name, "backward"] for name in stacks},
        driver_calls={name: count_driver_calls(stacks[name]) for name in backends},
    )
    print(report(result))
    if arguments.json:
        results.write(arguments.json, result)


if __name__ == "__main__":
    main()
