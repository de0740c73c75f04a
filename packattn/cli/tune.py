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

from packattn.backends import BACKENDS, gpu, tuning
from packattn.backends.cuda import extension
from packattn.backends.triton.tiles import HEAD_DIMS, Plan
from packattn.backends.tuning import FORMS, Choice, Form
from packattn.bench import memory, options, results
from packattn.bench.workers import Failed
from packattn.cli import environment, tile_search, trials
from packattn.cli.pool import Pool

_CONTENDERS = ("cuda", "triton")
_MOST_WORKERS = 12
_WORKER_BYTES = 3 << 30  # about the most that one takes, of the GPU and of the host
# The shares of the budget, after the build, by which tiles are chosen and then confirmed.
_SEARCH_SHARE, _CONFIRM_SHARE = 0.45, 0.6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    environment.add_device_argument(parser)
    add = parser.add_argument
    # fmt: off
    add("--budget", type=options.seconds, default=900.0, metavar="S",
        help="for all the trials, after the build. What does not fit is left out (default: 900)")
    add("--time-limit", type=options.seconds, default=180.0, metavar="S",
        help="after which one trial counts as hung (default: 180)")
    add("--head-sizes", nargs="*", type=int, choices=HEAD_DIMS, default=HEAD_DIMS, metavar="N",
        help="whose Triton tiles to search; none keeps the table's (default: 64 128 256)")
    # fmt: on


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a backend failed. The choice is saved even so, to replace an older one."""
    device = environment.find_device(arguments.device)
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
        plans = tuner.choose_tiles(target.arch, sorted(set(arguments.head_sizes)))
        seconds = tuner.time(tuner.check(plans), plans)

    if seconds:
        print(f"\n{_table(seconds)}")
    if left_out := [form for form in FORMS if form not in seconds and not tuner.failed]:
        print(f"\nThe budget ran out before {len(left_out)} forms were timed. Raise --budget.")
        if not seconds:
            print("Nothing was saved.")
            return 1
    winners = frozenset(form for form, times in seconds.items() if _fastest(times) == "cuda")
    choice = Choice(winners, {} if tuner.failed & {"triton", "timing"} else plans)
    path = tuning.save(target, choice, _evidence(device, tuner.verdicts, seconds))
    print(f"\n`auto` takes cuda for {len(winners)} of {len(FORMS)} forms. Saved in {path}")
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

    def choose_tiles(self, arch: str, dims: list[int]) -> dict[int, Plan]:
        if "triton" not in self.backends:
            return {}
        pool, device, report = self.pool, self.device, self.report
        plans = tile_search.search(pool, device, arch, dims, self._by(_SEARCH_SHARE), report)
        return tile_search.confirm(pool, device, plans, self._by(_CONFIRM_SHARE), report)

    def check(self, plans: trials.Plans) -> list[Form]:
        """The forms that each sound backend has passed. One fault rules a backend out in all."""
        checks = {
            (name, form): partial(trials.check, name, self.device, form, plans)
            for form in FORMS
            for name in self.backends
        }
        passed = set()
        for (name, form), failure in self.pool.run(checks, self._by(0.85)):
            if failure:
                self._fail(name, failure)
            else:
                passed.add((name, form))
                self.verdicts.setdefault(name, "passed")
                self.report(f"{name}: {form}: passed")
        self.backends = [name for name in self.backends if name not in self.failed]
        return [form for form in FORMS if all((name, form) in passed for name in self.backends)]

    def time(self, forms: list[Form], plans: trials.Plans) -> dict[Form, dict[str, trials.Seconds]]:
        timings = {
            form: partial(trials.time_backends, self.backends, self.device, form, plans)
            for form in forms
            if self.backends
        }
        seconds = {}
        for form, times in self.pool.run(timings, self._by(1), alone=True):
            if isinstance(times, Failed):  # on a larger pack than any check had, so trust none
                self._fail("timing", times)
                return {}
            seconds[form] = times
            self.report(f"{form}: {_fastest(times)} is fastest")
        return seconds

    def _by(self, share: float) -> float:
        return self.start + share * self.budget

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
    rooms = filter(None, map(memory.total_bytes, (device, torch.device("cpu"))))
    by_memory = min(rooms, default=0) // _WORKER_BYTES
    return max(1, min(os.cpu_count() or 1, by_memory, _MOST_WORKERS))


def _require_writable(target: gpu.Gpu) -> None:
    """Fail before minutes of trials, not after them."""
    path = tuning.user_file(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}. XDG_CACHE_HOME chooses another place")


def _fastest(times: dict[str, trials.Seconds]) -> str:
    """By the geometric mean, so that the long workloads do not outvote the short ones."""
    return min(times, key=lambda name: statistics.geometric_mean(times[name].values()))


def _table(seconds: dict[Form, dict[str, trials.Seconds]]) -> str:
    lines = [f"{'Forward plus backward, ms':46}" + "".join(f"{w:>11}" for w in trials.WORKLOADS)]
    for form, times in seconds.items():
        for row, (name, by_workload) in enumerate(times.items()):
            figures = "".join(f"{by_workload[w] * 1e3:11.3f}" for w in trials.WORKLOADS)
            mark = "  fastest" if name == _fastest(times) else ""
            lines.append(f"{'' if row else form!s:40}{name:6}{figures}{mark}")
    return "\n".join(lines)


def _evidence(
    device: torch.device, verdicts: dict[str, str], seconds: dict[Form, dict[str, trials.Seconds]]
) -> dict[str, Any]:
    return {
        **results.start("tuning", "measured", device),
        "built_with_cuda": None if extension.why_missing() else extension.load().CUDA_VERSION,
        "trials": verdicts,
        "seconds": {str(form): times for form, times in seconds.items()},
    }
