"""Looks for Triton tiles that beat the defaults on this GPU, one head dim and kernel at a time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from packattn.backends.triton.tiles import TileConfig, TileSet, alternatives, default_tiles
from packattn.backends.tuning import TuningKey
from packattn.bench.workers import Failed
from packattn.cli import trials
from packattn.cli.pool import Pool

_MIN_SPEEDUP = 1.03  # less may be noise, and other tiles give other bits
_CHECKS_SHARE = 0.6  # of the search's time. The checks include the compiles


class _TunedKernel(NamedTuple):
    head_dim: int
    name: str  # a field of `TileSet`

    def __str__(self) -> str:
        return f"head dim {self.head_dim}, {self.name.replace('_', ' ')}"

    @property
    def key(self) -> TuningKey:
        """Its tile is chosen on the commonest call that runs it, and serves all in 16 bits."""
        return TuningKey(torch.bfloat16, self.head_dim, gqa=not self.name.startswith("short"))


def search(
    pool: Pool,
    device: torch.device,
    *,
    arch: str,
    head_dims: Sequence[int],
    deadline: float,
    report: Callable[[str], None],
) -> dict[int, TileSet]:
    """By head dim, the tiles that passed their checks and are faster than the defaults."""
    defaults = {head_dim: default_tiles(arch, head_dim) for head_dim in head_dims}

    def defaults_with(kernel: _TunedKernel, tile: TileConfig) -> TileSet:
        return defaults[kernel.head_dim]._replace(**{kernel.name: tile})

    # The kernels for long documents take most of a training step, so they come first.
    kernels = [_TunedKernel(dim, name) for name in reversed(TileSet._fields) for dim in head_dims]
    passed = {kernel: [getattr(defaults[kernel.head_dim], kernel.name)] for kernel in kernels}
    checks = {
        (kernel, tile): partial(
            trials.check,
            "triton",
            device,
            key=kernel.key,
            tiles={kernel.head_dim: defaults_with(kernel, tile)},
        )
        for kernel, (default,) in passed.items()
        for tile in alternatives(default)
    }
    checks_end = deadline - (1 - _CHECKS_SHARE) * (deadline - time.monotonic())
    done = 0
    for done, ((kernel, tile), failure) in enumerate(pool.run(checks, checks_end), 1):
        verdict = f"left out: {str(failure).splitlines()[0]}" if failure else "passed"
        report(f"{done}/{len(checks)} {kernel}, tile {tuple(tile)}: {verdict}")
        if not failure:
            passed[kernel].append(tile)
    if done < len(checks):
        report(f"{len(checks) - done} tiles were not tried within the budget")

    timings = {
        kernel: partial(
            trials.time_tiles,
            [defaults_with(kernel, tile) for tile in candidates],
            device,
            key=kernel.key,
            is_backward="backward" in kernel.name,
        )
        for kernel, candidates in passed.items()
        if len(candidates) > 1
    }
    tuned: dict[int, TileSet] = {}
    for kernel, times in pool.run(timings, deadline, alone=True):
        if isinstance(times, Failed):
            report(f"{kernel}: keeps the default tile, since the timing failed: {times}")
            continue
        means = [statistics.geometric_mean(seconds.values()) for seconds in times]
        best, speedup = passed[kernel][means.index(min(means))], means[0] / min(means)
        if speedup < _MIN_SPEEDUP:
            report(f"{kernel}: keeps the default tile")
            continue
        report(f"{kernel}: tile {tuple(best)} makes the pass {speedup:.2f} times as fast")
        so_far = tuned.get(kernel.head_dim, defaults[kernel.head_dim])
        tuned[kernel.head_dim] = so_far._replace(**{kernel.name: best})
    return tuned


def confirm(
    pool: Pool,
    device: torch.device,
    tiles: trials.TilesByHeadDim,
    *,
    deadline: float,
    report: Callable[[str], None],
) -> dict[int, TileSet]:
    """The sets of tiles that pass as a whole, and that launch with every option on."""
    checks = {dim: partial(_check_all_kernels, device, dim, tiles) for dim in tiles}
    outcomes = dict(pool.run(checks, deadline))
    for head_dim in tiles:
        if failure := outcomes.get(head_dim, "the budget ran out"):
            report(f"head dim {head_dim}: keeps the default tiles after all: {failure}")
    return {head_dim: tiles[head_dim] for head_dim in sorted(outcomes) if not outcomes[head_dim]}


def _check_all_kernels(device: torch.device, head_dim: int, tiles: trials.TilesByHeadDim) -> None:
    for key in dict.fromkeys(_TunedKernel(head_dim, name).key for name in TileSet._fields):
        trials.check_with_options(device, key, tiles)
