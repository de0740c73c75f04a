"""What one contender does with one case, in its own process: warm up, be checked, and be timed.

Nothing stays on the device between calls, so only the contender being timed needs memory.
"""

from __future__ import annotations

import dataclasses
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from packattn.backend_checks import accuracy, blocked_reference
from packattn.backend_checks.config import Inputs, Mismatch, Results
from packattn.backends import gpu
from packattn.backends.cuda import extension
from packattn.bench import memory, timer
from packattn.bench.case import Case
from packattn.bench.ceilings import Ceilings
from packattn.bench.contenders.base import Contender, Unavailable
from packattn.bench.forest import Forest

ContenderFactory: TypeAlias = Callable[[Case], Contender]
ContenderRecord: TypeAlias = dict[str, Any]  # its `status` is ok, unavailable, wrong or failed

_LONGEST_CALL = 30.0  # seconds, at the matmul ceiling
_MIN_SAMPLES = 2  # of each phase, in one round
_SMALL_PACK = (17, 111)
_SMALL_TREE = Forest((47, 17, 64), (-1, 0, 0))


class Measurement(NamedTuple):
    """One round of one contender on one case."""

    record: ContenderRecord
    samples: dict[str, timer.Samples]  # by phase; empty unless the status is ok
    seconds: float = 0.0  # spent on the samples


class _PreparedContender:
    """A contender with the inputs in the memory layout that it takes."""

    def __init__(self, contender: Contender, inputs: Inputs) -> None:
        q, k, v, self.d_out, _ = inputs.map(contender.arrange)
        self.q, self.k, self.v = (x.detach().requires_grad_() for x in (q, k, v))
        self.contender, self.shared = contender, contender.set_up()

    def forward(self) -> Tensor:
        return self.contender.attend(self.q, self.k, self.v, self.shared)

    def backward(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (self.q, self.k, self.v), self.d_out)

    def step(self) -> None:
        self.backward(self.forward())

    def results(self, d_out: Tensor) -> Results:
        """On the case's own tokens. Only this `d_out` has zeros, which a GPU multiplies faster."""
        contender, out = self.contender, self.forward()
        found = torch.autograd.grad(out, (self.q, self.k, self.v), contender.arrange_once(d_out))
        dq, dk, dv = map(contender.restore_gradient, found)
        return {"out": contender.restore(out.detach()), "dq": dq, "dk": dk, "dv": dv}

    def peak_bytes(self) -> int | None:
        """Of the inputs, the set-up and a forward and backward."""

        def step() -> None:
            shared = self.contender.set_up()
            self.backward(self.contender.attend(self.q, self.k, self.v, shared))

        peak = memory.peak_bytes(step, self.q.device)
        inputs = sum(x.nbytes for x in (self.q, self.k, self.v, self.d_out))
        return None if peak is None else peak + inputs


def start(
    make: ContenderFactory, cases: Sequence[Case], *, build: bool
) -> list[ContenderRecord | None]:
    """A process's first call. For each case, the record of why the contender cannot run it."""
    device = cases[0].device
    if build and (target := gpu.driver.describe(device)):
        extension.build(target.arch)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # some peers launch on the current device
    records = [_attempt(make, case)[1] for case in cases]
    if not all(records):  # load the reference's libraries now, while others load theirs
        case = small(cases[0])
        for dtype in torch.float32, case.dtype:
            blocked_reference.dense(case.inputs(), case.boundaries(), dtype, device=device)
    return records


def small(case: Case) -> Case:
    if case.has_trees:
        return dataclasses.replace(case, lengths=_SMALL_TREE.lengths, parents=_SMALL_TREE.parents)
    return case.with_documents(_SMALL_PACK)


def warm_up(make: ContenderFactory, case: Case) -> ContenderRecord | None:
    """Compile what the case needs. Returns a record if that fails."""

    def run(case: Case) -> None:
        try:
            _PreparedContender(make(case), case.inputs()).step()
        except torch.OutOfMemoryError:
            return  # others are warming up too, and it will have the device to itself when timed
        timer.synchronize(case.device)

    record = _attempt(run, case)[1]
    _release(case.device)
    return record


def measure(
    make: ContenderFactory, case: Case, *, ceilings: Ceilings, seconds: float, check: bool
) -> Measurement:
    """About `seconds` of samples. With `check`, only if its results pass the accuracy check."""

    def run(case: Case) -> Measurement:
        contender, inputs = make(case), case.inputs()
        _require_affordable(contender, ceilings)
        prepared = _PreparedContender(contender, inputs)
        record: ContenderRecord = {"status": "ok"}
        if check:
            record["error"] = accuracy.compare_large(
                prepared.results(inputs.d_out), inputs, case.boundaries(), causal=case.causal
            )
            record["peak_bytes"] = prepared.peak_bytes()
        else:
            prepared.step()
        began = time.perf_counter()
        tasks: dict[str, timer.Task] = {
            "set_up": contender.set_up,
            "forward": prepared.forward,
            "backward": timer.Staged(prepared.forward, prepared.backward),
        }
        samples = timer.sample(tasks, case.device, seconds * 3 / 4, _MIN_SAMPLES)
        samples["eager"] = timer.back_to_back(prepared.step, case.device, seconds / 4, _MIN_SAMPLES)
        return Measurement(record, samples, time.perf_counter() - began)

    measured, record = _attempt(run, case)
    _release(case.device)
    return Measurement(record, {}) if record else measured


def brief(message: str) -> str:
    return next(iter(message.strip().splitlines()), "")[:240]


def _require_affordable(contender: Contender, ceilings: Ceilings) -> None:
    """Refuses a case that would take minutes, or exhaust memory, which kills a CPU process."""
    case = contender.case
    total = memory.total_bytes(case.device)
    if total is not None and contender.extra_bytes() > total // 4:
        raise Unavailable(
            f"its mask, padding or copies would take {contender.extra_bytes() / 2**30:.0f} GiB"
        )
    waste = contender.pairs() / case.visible_pairs
    flops = waste * (case.forward_cost.flops + case.backward_cost.flops)
    if waste > 2 and flops / ceilings.flops_per_second > _LONGEST_CALL:
        raise Unavailable(f"it computes {waste:.0f} times the scores, and would take minutes")


def _attempt(function: Callable[[Case], object], case: Case) -> tuple[Any, ContenderRecord | None]:
    """What it returns, or a record of what went wrong. Raises only if the device is lost."""
    try:
        return function(case), None
    except Unavailable as error:
        return None, {"status": "unavailable", "reason": str(error)}
    except Mismatch as error:
        return None, {"status": "wrong", "reason": str(error)}
    except Exception as error:
        try:
            timer.synchronize(case.device)
        except RuntimeError:
            raise error from None
        traceback.print_exc()
        reason = f"{type(error).__name__}: {brief(str(error))}"
        return None, {"status": "failed", "reason": reason}


def _release(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
