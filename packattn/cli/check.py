"""`packattn check`: does each backend give the right answer on this machine?"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch

from packattn import devices, tables
from packattn.arguments import build_call
from packattn.backend_checks import checks_for, tree_checks_for
from packattn.backend_checks.config import BackendConfig
from packattn.backends import BACKENDS, cuda
from packattn.bench.workers import Failed, Worker
from packattn.cli import environment

# (dtype, head dim, GQA group). Together they have each dtype and the two common head dims. A group
# of 4 is enough for Triton to split its key tiles.
_SPECIALISATIONS = ((torch.bfloat16, 128, 4), (torch.float16, 64, 1), (torch.float32, 64, 3))
_COLUMN_WIDTHS = (23, 20)
_TIME_LIMIT = 600.0  # seconds for one check, with its compiles
# A fault on these devices may hang its process, or leave it unable to check the next backend.
_ISOLATED_DEVICES = ("cuda",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices.add_argument(parser)
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        help="check only this one, in this process, and fail if it is not usable",
    )


def run(arguments: argparse.Namespace) -> int:
    # Any accelerator by default, such as a Mac's, since the torch backend runs on them all.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = devices.resolve(arguments.device or str(accelerator or "cpu"))
    print(environment.describe(device))
    failures, isolate = 0, device.type in _ISOLATED_DEVICES and not arguments.backend
    for name in [arguments.backend] if arguments.backend else BACKENDS:
        if reason := BACKENDS[name].why_unusable(device):
            print(f"\n{name}: not usable: {reason}")
            failures += bool(arguments.backend)
            continue
        print(f"\n{name}: usable")
        with Worker() if isolate else nullcontext() as worker:
            for line, failed in _check_backend(name, device, worker):
                print(f"  {line}", flush=True)
                failures += failed
    print(f"\nFAILED: {failures} in all" if failures else "\nAll checks passed.")
    return 1 if failures else 0


def _check_backend(
    name: str, device: torch.device, worker: Worker | None
) -> Iterator[tuple[str, bool]]:
    """Each line to print, and whether it reports a failure."""
    if name == "cuda" and (fault := _fault(partial(cuda.probe_tma, device), worker)):
        yield f"FAILED: {fault}", True  # every later check would fail too, and less clearly
        return
    for dtype, head_dim, group in _SPECIALISATIONS:
        config = BackendConfig(name, device, dtype, head_dim, heads=group)
        label = f"{str(dtype).removeprefix('torch.')}, head dim {head_dim}"
        if reason := BACKENDS[name].why_refused(build_call(*config.inputs(1)[:3], [0, 1])):
            yield _row(label, f"not covered: {reason}"), False
            continue
        checks = checks_for(config)
        if "tree" in BACKENDS[name].SUPPORTS and dtype == torch.bfloat16:
            checks |= tree_checks_for(config)
        for title, check in checks.items():
            fault = _fault(check, worker)
            yield _row(label, title, f"FAILED: {fault}" if fault else "ok"), bool(fault)
            if worker and worker.closed:
                return


def _row(*cells: str) -> str:
    return tables.row(cells, _COLUMN_WIDTHS, left=len(cells))


def _fault(check: Callable[[], None], worker: Worker | None) -> str | None:
    try:
        if worker:
            worker.call(check, time_limit=_TIME_LIMIT)
        else:
            check()
    except Failed as failure:
        return str(failure)
    except Exception as error:  # a crash is a finding too, and the other checks go on
        return f"{type(error).__name__}: {error}"
    return None
