"""`packattn tune`: should `auto` take the CUDA kernels on this GPU?"""

from __future__ import annotations

import argparse
import os
import statistics
from functools import partial
from typing import Any

import torch

from packattn.backends import BACKENDS, gpu, tuning
from packattn.backends.cuda import extension
from packattn.backends.tuning import FORMS, Form
from packattn.bench import options, results
from packattn.cli import environment, trials

_CONTENDERS = ("cuda", "triton")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    environment.add_device_argument(parser)
    parser.add_argument(
        "--time-limit",
        type=options.seconds,
        default=900.0,
        metavar="S",
        help="for each backend's checks, and for the timing (default: 900)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a trial failed. The choice is saved all the same, to replace an older one."""
    device = environment.find_device(arguments.device)
    if reason := BACKENDS["cuda"].why_unusable(device):
        raise ValueError(f"there is nothing to choose without the 'cuda' backend: {reason}")
    target = gpu.driver.describe(device)
    assert target is not None
    _require_writable(target)
    print(environment.describe(device), end="\n\n", flush=True)

    verdicts = {name: _check(name, device, arguments.time_limit) for name in _CONTENDERS}
    passed = [name for name, verdict in verdicts.items() if verdict == "passed"]
    seconds: dict[Form, trials.Seconds] = {}
    if passed:
        try:
            trial = partial(trials.time, passed, device, FORMS)
            seconds = trials.isolated(trial, arguments.time_limit)
            print(f"\n{_table(seconds)}")
        except trials.Failed as failure:
            verdicts["timing"] = f"FAILED: {failure}"
            print(f"timing: {verdicts['timing']}")

    winners = [form for form, times in seconds.items() if _fastest(times) == "cuda"]
    path = tuning.save(target, winners, _evidence(device, verdicts, seconds))
    print(f"\n`auto` takes cuda for {len(winners)} of {len(FORMS)} forms. Saved in {path}")
    return any(verdict.startswith("FAILED") for verdict in verdicts.values())


def _require_writable(target: gpu.Gpu) -> None:
    """Fail before minutes of trials, not after them."""
    path = tuning.user_file(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}. XDG_CACHE_HOME chooses another place")


def _check(name: str, device: torch.device, time_limit: float) -> str:
    print(f"{name}: ", end="", flush=True)
    if reason := BACKENDS[name].why_unusable(device):
        verdict = f"not usable: {reason}"
    else:
        try:
            trials.isolated(partial(trials.check, name, device, FORMS), time_limit)
            verdict = "passed"
        except trials.Failed as failure:
            verdict = f"FAILED: {failure}"
    print(verdict, flush=True)
    return verdict


def _fastest(times: trials.Seconds) -> str:
    """By the geometric mean, so that the long workloads do not outvote the short ones."""
    return min(times, key=lambda name: statistics.geometric_mean(times[name].values()))


def _table(seconds: dict[Form, trials.Seconds]) -> str:
    lines = [f"{'Forward plus backward, ms':46}" + "".join(f"{w:>11}" for w in trials.WORKLOADS)]
    for form, times in seconds.items():
        for row, (name, by_workload) in enumerate(times.items()):
            figures = "".join(f"{by_workload[w] * 1e3:11.3f}" for w in trials.WORKLOADS)
            mark = "  fastest" if name == _fastest(times) else ""
            lines.append(f"{'' if row else form!s:40}{name:6}{figures}{mark}")
    return "\n".join(lines)


def _evidence(
    device: torch.device, verdicts: dict[str, str], seconds: dict[Form, trials.Seconds]
) -> dict[str, Any]:
    return {
        **results.start("tuning", "measured", device),
        "built_with_cuda": extension.load().CUDA_VERSION,
        "trials": verdicts,
        "seconds": {str(form): times for form, times in seconds.items()},
    }
