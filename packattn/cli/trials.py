"""The checks and timings of `packattn tune`, and the subprocess that each runs in.

A kernel that faults leaves its process without a GPU, and one that hangs never returns.
"""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from torch import Tensor

from packattn.api import attention
from packattn.backends.tuning import Form
from packattn.bench import timer, workloads
from packattn.bench.case import Case
from packattn.checks import CHECKS, accuracy, counting
from packattn.checks.subject import Mismatch, Subject
from packattn.layout import Layout

Result = TypeVar("Result")
Seconds = dict[str, dict[str, float]]  # by backend, then workload

WORKLOADS = ("sst2", "gsm8k", "wikipedia", "openchat")
_GROUP = 4
_MIXED = [
    0,
    37,
    900,
]  # the second is long enough for the backward that `deterministic=False` allows


class Failed(Exception):
    """A trial raised, crashed or ran out of time."""


def check(backend: str, device: torch.device, forms: Sequence[Form]) -> None:
    for form in forms:
        subject = Subject(backend, device, form.dtype, form.dim, 2 * _group(form), 2)
        try:
            for run in CHECKS.values():
                run(subject)
            counting.check(subject, _MIXED, _MIXED[-1], causal=False, window=(70, 20))
            accuracy.check(subject, _MIXED, _MIXED[-1], deterministic=False)
        except Mismatch as mismatch:
            raise Mismatch(f"{form}: {mismatch}") from None


def time(
    backends: Sequence[str],
    device: torch.device,
    forms: Sequence[Form],
    tokens: int = 16384,
    heads: int = 32,
) -> dict[Form, Seconds]:
    """Causal forward plus backward. The backends take turns, so they meet the same clocks."""
    seconds: dict[Form, Seconds] = {form: {name: {} for name in backends} for form in forms}
    for form in forms:
        for workload in WORKLOADS:
            lengths = tuple(workloads.draw(workload, tokens))
            case = Case(
                workload, lengths, heads, heads // _group(form), form.dim, form.dtype, device
            )
            *qkv, d_out = case.inputs()
            step = partial(_step, qkv, d_out, Layout.from_lengths(lengths).to(device))
            tasks = {name: partial(step, name) for name in backends}
            for name, timing in timer.measure(tasks, device, seconds=0.5).items():
                seconds[form][name][workload] = timing.median
    return seconds


def isolated(trial: Callable[[], Result], time_limit: float) -> Result:
    """What `trial`, which must pickle, returns in a new process."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(trial, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(time_limit):
            raise Failed(f"it did not finish within {time_limit:g} s")
        error, result = receiver.recv()
    except EOFError:
        process.join()
        raise Failed(f"its process ended with {_describe_exit(process.exitcode or 0)}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if error:
        raise Failed(error)
    returned: Result = result
    return returned


def _report(trial: Callable[[], Any], sender: Connection) -> None:
    try:
        sender.send((None, trial()))
    except Exception as error:
        sender.send((f"{type(error).__name__}: {error}", None))


def _describe_exit(code: int) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"


def _group(form: Form) -> int:
    return _GROUP if form.grouped else 1


def _step(qkv: list[Tensor], d_out: Tensor, layout: Layout, backend: str) -> object:
    q, k, v = (x.detach().requires_grad_() for x in qkv)
    return torch.autograd.grad(attention(q, k, v, layout, backend=backend), (q, k, v), d_out)
