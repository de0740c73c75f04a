"""`packattn tune`: build the CUDA kernels, choose Triton's tiles, and find the faster backend."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from contextlib import closing
from functools import partial
from typing import Any

import torch

from packattn import devices, tables
from packattn.backends import BACKENDS, gpu, tuning
from packattn.backends.cuda import extension
from packattn.backends.triton.tiles import HEAD_DIMS, TileSet
from packattn.backends.tuning import KEYS, Choice, TuningKey
from packattn.bench import memory, options, results
from packattn.bench.workers import Failed
from packattn.cli import environment, tile_search, trials
from packattn.cli.pool import Pool

_CONTENDERS = ("cuda", "triton")
_MAX_WORKERS = 12
_WORKER_BYTES = 3 << 30  # about the most memory that a worker takes, on the GPU and on the host
# When each stage must end, as a fraction of the budget. The timing of the backends gets the rest.
_SEARCH_END, _CONFIRM_END, _CHECK_END = 0.45, 0.6, 0.85

_Timings = dict[TuningKey, dict[str, trials.Seconds]]  # by key, then by backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices.add_argument(parser)
    add = parser.add_argument
    # fmt: off
    add("--budget", type=options.seconds, default=900.0, metavar="S",
        help="for all the trials, after the build. What does not fit is left out (default: 900)")
    add("--time-limit", type=options.seconds, default=180.0, metavar="S",
        help="after which one trial counts as hung (default: 180)")
    add("--head-dims", "--head-sizes", nargs="*", type=int, choices=HEAD_DIMS, default=HEAD_DIMS,
        metavar="N", help="to search Triton tiles for; with no N, none (default: 64 128 256)")
    # fmt: on


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a backend failed. The choice is saved even so, to replace an older one."""
    device = devices.resolve(arguments.device)
    if (target := gpu.driver.describe(device)) is None:
        raise ValueError(f"it needs an NVIDIA GPU, or one of AMD's, and the device is {device}")
    _require_writable(target)
    print(environment.describe(device), end="\n\n", flush=True)

    unusable = {"cuda": _build(target, device), "triton": BACKENDS["triton"].why_unusable(device)}
    if all(unusable.values()):
        reasons = "; ".join(f"{name}: {reason}" for name, reason in unusable.items())
        raise ValueError(f"there is nothing to tune. {reasons}")
    with closing(Pool(_workers(device), arguments.time_limit)) as pool:
        tuner = _Tuner(pool, device, arguments.budget, unusable)
        tiles = tuner.choose_tiles(target.arch, sorted(set(arguments.head_dims)))
        seconds = tuner.time(tuner.check(tiles), tiles)

    if seconds:
        print(f"\n{_table(seconds)}")
    if left_out := [key for key in KEYS if key not in seconds and not tuner.failed]:
        print(
            f"\nThe budget ran out before {len(left_out)} kinds of call were timed. Raise --budget."
        )
        if not seconds:
            print("Nothing was saved.")
            return 1
    winners = frozenset(key for key, times in seconds.items() if _fastest(times) == "cuda")
    choice = Choice(winners, {} if tuner.failed & {"triton", "timing"} else tiles)
    path = tuning.save(target, choice, _evidence(device, tuner.verdicts, seconds))
    print(f"\n`auto` takes cuda for {len(winners)} of {len(KEYS)} kinds of call. Saved in {path}")
    return bool(tuner.failed)


class _Tuner:
    def __init__(
        self, pool: Pool, device: torch.device, budget: float, unusable: dict[str, str | None]
    ) -> None:
        self.pool, self.device = pool, device
        self.start, self.budget = time.monotonic(), budget
        self.backends = [name for name in _CONTENDERS if not unusable[name]]
        self.verdicts = {name: f"not usable: {why}" for name, why in unusable.items() if why}
        self.failed: set[str] = set()
        for name, verdict in self.verdicts.items():
            self.report(f"{name}: {verdict}")

    def report(self, line: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s] {line}", flush=True)

    def choose_tiles(self, arch: str, head_dims: list[int]) -> dict[int, TileSet]:
        if "triton" not in self.backends:
            return {}
        tiles = tile_search.search(
            self.pool,
            self.device,
            arch=arch,
            head_dims=head_dims,
            deadline=self._deadline(_SEARCH_END),
            report=self.report,
        )
        return tile_search.confirm(
            self.pool, self.device, tiles, deadline=self._deadline(_CONFIRM_END), report=self.report
        )

    def check(self, tiles: trials.TilesByHeadDim) -> list[TuningKey]:
        """The keys that every remaining backend passed. One failure rules a backend out for all."""
        checks = {
            (name, key): partial(trials.check, name, self.device, key, tiles)
            for key in KEYS
            for name in self.backends
        }
        passed = set()
        for (name, key), failure in self.pool.run(checks, self._deadline(_CHECK_END)):
            if failure:
                self._fail(name, failure)
            else:
                passed.add((name, key))
                self.verdicts.setdefault(name, "passed")
                self.report(f"{name}: {key}: passed")
        self.backends = [name for name in self.backends if name not in self.failed]
        return [key for key in KEYS if all((name, key) in passed for name in self.backends)]

    def time(self, keys: list[TuningKey], tiles: trials.TilesByHeadDim) -> _Timings:
        timings = {
            key: partial(trials.time_backends, self.backends, self.device, key, tiles)
            for key in keys
            if self.backends
        }
        seconds = {}
        for key, times in self.pool.run(timings, self._deadline(1), alone=True):
            if isinstance(times, Failed):  # its pack is larger than any check's, so trust no result
                self._fail("timing", times)
                return {}
            seconds[key] = times
            self.report(f"{key}: {_fastest(times)} is fastest")
        return seconds

    def _deadline(self, fraction: float) -> float:
        return self.start + fraction * self.budget

    def _fail(self, name: str, failure: Failed) -> None:
        self.failed.add(name)
        self.verdicts[name] = f"FAILED: {failure}"
        self.report(f"{name}: {self.verdicts[name]}")


def _build(target: gpu.Gpu, device: torch.device) -> str | None:
    """Builds the extension if it is missing. Returns why `cuda` cannot run, if it cannot."""
    if (target.capability or 0) >= 80:
        try:
            extension.build(target.arch)
        except extension.BuildError as error:
            if extension.why_missing():
                return str(error)
            print(f"Keeping the CUDA kernels as they are built: {error}\n")
    return BACKENDS["cuda"].why_unusable(device)


def _workers(device: torch.device) -> int:
    capacities = filter(None, map(memory.total_bytes, (device, torch.device("cpu"))))
    by_memory = min(capacities, default=0) // _WORKER_BYTES
    return max(1, min(os.cpu_count() or 1, by_memory, _MAX_WORKERS))


def _require_writable(target: gpu.Gpu) -> None:
    """Fail before minutes of trials, not after them."""
    path = tuning.user_file(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}. XDG_CACHE_HOME chooses another place")


def _fastest(times: dict[str, trials.Seconds]) -> str:
    """By the geometric mean, so that the long workloads do not outvote the short ones."""
    return min(times, key=lambda name: statistics.geometric_mean(times[name].values()))


def _table(seconds: _Timings) -> str:
    rows = [["Forward plus backward, ms", "", *trials.WORKLOADS]]
    for key, times in seconds.items():
        for row, (name, by_workload) in enumerate(times.items()):
            figures = (f"{by_workload[workload] * 1e3:.3f}" for workload in trials.WORKLOADS)
            mark = "fastest" if name == _fastest(times) else ""
            rows.append(["" if row else str(key), name, *figures, mark])
    return tables.aligned(rows, left=2)


def _evidence(device: torch.device, verdicts: dict[str, str], seconds: _Timings) -> dict[str, Any]:
    return {
        **results.start("tuning", "measured", device),
        "built_with_cuda": None if extension.why_missing() else extension.load().CUDA_VERSION,
        "trials": verdicts,
        "seconds": {key.stored_name: times for key, times in seconds.items()},
    }
