"""Looks for Triton tiles that beat the table's on this GPU, one head dim and kernel at a time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from packattn.backends.triton.tiles import Plan, Tiles, alternatives, plan_for
from packattn.backends.tuning import Form
from packattn.bench.workers import Failed
from packattn.cli import trials
from packattn.cli.pool import Pool

_LEAST_GAIN = 1.03  # less may be noise, and other tiles give other bits
_CHECKS_SHARE = 0.6  # of the time. They include the compiles


class _Kernel(NamedTuple):
    dim: int
    name: str  # a field of `Plan`

    def __str__(self) -> str:
        return f"head size {self.dim}, {self.name.replace('_', ' ')}"


def search(
    pool: Pool,
    device: torch.device,
    arch: str,
    dims: Sequence[int],
    deadline: float,
    report: Callable[[str], None],
) -> dict[int, Plan]:
    """By head dim, each plan that passed its checks and is faster than the table's."""
    table = {dim: plan_for(arch, 2, dim) for dim in dims}

    def plan_with(kernel: _Kernel, tiles: Tiles) -> Plan:
        return table[kernel.dim]._replace(**{kernel.name: tiles})

    # The long class comes first, in case time runs out: it takes most of a step.
    kernels = [_Kernel(dim, name) for name in reversed(Plan._fields) for dim in dims]
    passed = {kernel: [getattr(table[kernel.dim], kernel.name)] for kernel in kernels}
    checks = {
        (kernel, tiles): partial(
            trials.check,
            "triton",
            device,
            _form(kernel.dim),
            {kernel.dim: plan_with(kernel, tiles)},
        )
        for kernel, (default,) in passed.items()
        for tiles in alternatives(default)
    }
    checks_end = deadline - (1 - _CHECKS_SHARE) * (deadline - time.monotonic())
    done = 0
    for done, ((kernel, tiles), failure) in enumerate(pool.run(checks, checks_end), 1):
        verdict = f"left out: {str(failure).splitlines()[0]}" if failure else "passed"
        report(f"{done}/{len(checks)} {kernel}, tiles {tuple(tiles)}: {verdict}")
        if not failure:
            passed[kernel].append(tiles)
    if done < len(checks):
        report(f"{len(checks) - done} tiles were not tried within the budget")

    timings = {
        kernel: partial(
            trials.time_plans, [plan_with(kernel, tiles) for tiles in candidates], device,
            _form(kernel.dim), "backward" in kernel.name,
        )
        for kernel, candidates in passed.items()
        if len(candidates) > 1
    }  # fmt: skip
    plans: dict[int, Plan] = {}
    for kernel, times in pool.run(timings, deadline, alone=True):
        if isinstance(times, Failed):
            report(f"{kernel}: keeps the table's tiles, since the timing failed: {times}")
            continue
        means = [statistics.geometric_mean(seconds.values()) for seconds in times]
        best, gain = passed[kernel][means.index(min(means))], means[0] / min(means)
        if gain < _LEAST_GAIN:
            report(f"{kernel}: keeps the table's tiles")
            continue
        report(f"{kernel}: tiles {tuple(best)} make the pass {gain:.2f} times as fast")
        plan = plans.get(kernel.dim, table[kernel.dim])
        plans[kernel.dim] = plan._replace(**{kernel.name: best})
    return plans


def confirm(
    pool: Pool,
    device: torch.device,
    plans: dict[int, Plan],
    deadline: float,
    report: Callable[[str], None],
) -> dict[int, Plan]:
    """Those of `plans` that pass as a whole, and launch with every option on."""
    checks = {dim: partial(trials.check_with_options, device, _form(dim), plans) for dim in plans}
    outcomes = dict(pool.run(checks, deadline))
    for dim in plans:
        if failure := outcomes.get(dim, "the budget ran out"):
            report(f"head size {dim}: keeps the table's tiles after all: {failure}")
    return {dim: plans[dim] for dim in sorted(outcomes) if not outcomes[dim]}


def _form(dim: int) -> Form:
    """Tiles are chosen on the commonest form, and serve all 16-bit calls of that head dim."""
    return Form(torch.bfloat16, dim, grouped=True)
