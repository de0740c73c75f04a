"""Runs one case: admits each contender that gives the right answer, then times them together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from packattn.bench import accuracy, memory, timer
from packattn.bench.case import Answer, Case, Inputs
from packattn.bench.ceilings import Ceilings
from packattn.bench.contenders.base import Contender, Unavailable

_LONGEST_CALL = 30.0  # seconds, at the matmul ceiling


class DeviceLost(Exception):
    """A contender's fault has left the GPU unusable for the rest of this process."""


class _Dropped(Exception):
    def __init__(self, name: str, status: str, reason: str) -> None:
        self.name, self.record = name, {"status": status, "reason": reason}


class _Entry:
    """A contender with the inputs in its own arrangement."""

    def __init__(self, contender: Contender, inputs: Inputs) -> None:
        *qkv, self.d_out = map(contender.arrange, inputs)
        self.q, self.k, self.v = (x.detach().requires_grad_() for x in qkv)
        self.contender, self.shared = contender, contender.set_up()

    def forward(self) -> Tensor:
        return self.contender.attend(self.q, self.k, self.v, self.shared)

    def backward(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (self.q, self.k, self.v), self.d_out)

    def answer(self) -> Answer:
        out = self.forward()
        return Answer(*map(self.contender.restore, (out.detach(), *self.backward(out))))

    def peak_bytes(self) -> int | None:
        """Of the inputs, the set-up and a forward and backward."""

        def step() -> None:
            shared = self.contender.set_up()
            self.backward(self.contender.attend(self.q, self.k, self.v, shared))

        peak = memory.peak_bytes(step, self.q.device)
        inputs = sum(x.nbytes for x in (self.q, self.k, self.v, self.d_out))
        return None if peak is None else peak + inputs


def run_case(
    case: Case,
    contenders: Mapping[str, Callable[[Case], Contender]],
    ceilings: Ceilings,
    seconds: float,
) -> dict[str, Any]:
    """The case's record. Each contender's `status` is ok, unavailable, wrong or failed."""
    records: dict[str, dict[str, Any]] = {}
    entries: dict[str, _Entry] = {}
    inputs = case.inputs()
    expected = accuracy.expected_answer(case, inputs)
    for name, make in contenders.items():
        try:
            with _blaming(name, case.device):
                contender = make(case)
                _require_affordable(contender, ceilings)
                entries[name] = _Entry(contender, inputs)
                error = accuracy.check(entries[name].answer(), expected, case.dtype)
                peak = entries[name].peak_bytes()
            records[name] = {"status": "ok", "error": error, "peak_bytes": peak}
        except _Dropped as dropped:
            records[name] = dropped.record
            entries.pop(name, None)
    del expected

    while entries:
        try:
            timings = timer.measure(_tasks(entries), case.device, seconds=seconds)
        except _Dropped as dropped:
            records[dropped.name] = dropped.record
            del entries[dropped.name]
            continue
        for name in entries:
            phases = (timings[name, phase] for phase in ("set_up", "forward", "backward"))
            records[name].update(_figures(case, ceilings, *phases))
        break
    return {**case.summary(), "contenders": records}


def _require_affordable(contender: Contender, ceilings: Ceilings) -> None:
    """Running out of a host's memory kills the process, so that has to be foreseen."""
    case = contender.case
    total = memory.total_bytes(case.device)
    if total is not None and contender.extra_bytes() > total // 4:
        raise Unavailable(
            f"its mask or padding would take {contender.extra_bytes() / 2**30:.0f} GiB"
        )
    waste = contender.pairs() / case.visible_pairs
    flops = waste * (case.forward_work.flops + case.backward_work.flops)
    if waste > 2 and flops / ceilings.flops_per_second > _LONGEST_CALL:
        raise Unavailable(f"it computes {waste:.0f} times the scores, and would take minutes")


@contextmanager
def _blaming(name: str, device: torch.device) -> Iterator[None]:
    """Turn whatever goes wrong into this contender's record, as long as the device survives."""
    try:
        yield
    except Unavailable as error:
        raise _Dropped(name, "unavailable", str(error)) from None
    except Exception as error:
        raise _failure(name, error, device) from None


def _failure(name: str, error: Exception, device: torch.device) -> Exception:
    if isinstance(error, accuracy.WrongAnswer):
        return _Dropped(name, "wrong", str(error))
    first_line = next(iter(str(error).strip().splitlines()), "")
    reason = f"{type(error).__name__}: {first_line[:200]}"
    try:
        timer.synchronize(device)
    except RuntimeError:
        return DeviceLost(f"the GPU faulted in {name} ({reason}); leave it out with --contenders")
    return _Dropped(name, "failed", reason)


def _tasks(entries: Mapping[str, _Entry]) -> dict[tuple[str, str], timer.Task]:
    tasks: dict[tuple[str, str], timer.Task] = {}
    for name, entry in entries.items():
        set_up, forward, backward = (
            _blamed(function, name, entry.q.device)
            for function in (entry.contender.set_up, entry.forward, entry.backward)
        )
        tasks[name, "set_up"], tasks[name, "forward"] = set_up, forward
        tasks[name, "backward"] = timer.Staged(forward, backward)
    return tasks


def _blamed(function: Callable[..., Any], name: str, device: torch.device) -> Callable[..., Any]:
    """`_blaming`, without the microseconds that a context manager adds to the host time."""

    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise _failure(name, error, device) from None

    return call


def _figures(
    case: Case,
    ceilings: Ceilings,
    set_up: timer.Timing,
    forward: timer.Timing,
    backward: timer.Timing,
) -> dict[str, Any]:
    seconds = forward.median + backward.median
    works = case.forward_work, case.backward_work
    return {
        "set_up": set_up._asdict(),
        "forward": forward._asdict(),
        "backward": backward._asdict(),
        "seconds": seconds,
        "tokens_per_second": case.tokens / seconds,
        "flops_per_second": sum(work.flops for work in works) / seconds,
        "roofline_share": sum(map(ceilings.floor, works)) / seconds,
    }
