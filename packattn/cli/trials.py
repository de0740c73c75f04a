"""The checks and timings of `packattn tune`. Each runs in a worker, under the tiles it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packattn.api import attention
from packattn.backend_checks import checks_for
from packattn.backend_checks.config import BackendConfig, Mismatch
from packattn.backends import cuda, triton
from packattn.backends.triton.tiles import Plan
from packattn.backends.tuning import Form
from packattn.bench import timer, workloads
from packattn.bench.case import Case
from packattn.layout import Layout

Plans = Mapping[int, Plan]  # by head dim
Seconds = dict[str, float]  # by workload

WORKLOADS = ("sst2", "gsm8k", "wikipedia", "openchat")
TOKENS, HEADS = 16384, 32
_GROUP = 4
_THREADS = 2  # for the float64 reference, of which several run at once


def check(backend: str, device: torch.device, form: Form, plans: Plans) -> None:
    torch.set_num_threads(_THREADS)
    if backend == "cuda":
        cuda.probe_tma(device)
    else:
        triton.use_plans(plans)
    config = BackendConfig(backend, device, form.dtype, form.dim, 2 * _group(form), 2)
    for title, run in checks_for(config).items():
        try:
            run()
        except Mismatch as mismatch:
            raise Mismatch(f"{form}, {title}: {mismatch}") from None


def check_with_options(device: torch.device, form: Form, plans: Plans) -> None:
    """Options take registers and shared memory, so tiles that fit without them may not launch."""
    check("triton", device, form, plans)
    config = BackendConfig("triton", device, form.dtype, form.dim, _group(form))
    per_head = torch.ones(config.heads, device=device)
    results = config.run(
        config.inputs(200), [0, 20, 200], cu_seqlens_k=[0, 30, 200], softcap=30.0,
        alibi_slopes=per_head, sinks=per_head, dropout_p=0.1, causal=False,
    )  # fmt: skip
    if not all(x.isfinite().all() for x in results.values()):
        raise Mismatch(f"{form}, with every option: a result is not finite")


def time_backends(
    backends: Sequence[str], device: torch.device, form: Form, plans: Plans
) -> dict[str, Seconds]:
    """Causal forward plus backward."""
    if "triton" in backends:
        triton.use_plans(plans)

    def task(step: _Step, backend: str) -> timer.Task:
        return lambda: step.backward(step.forward(backend))

    return dict(zip(backends, _time(device, form, backends, task, 0.3), strict=True))


def time_plans(
    plans: Sequence[Plan], device: torch.device, form: Form, backward: bool
) -> list[Seconds]:
    """One pass of `triton`, under each plan."""

    def task(step: _Step, plan: Plan) -> timer.Task:
        def prepare() -> Tensor:
            triton.use_plans({form.dim: plan})
            return step.forward("triton")

        return timer.Staged(
            prepare, step.backward if backward else lambda _: step.forward("triton")
        )

    return _time(device, form, plans, task, 0.2)


class _Step:
    def __init__(self, workload: str, device: torch.device, form: Form) -> None:
        lengths = tuple(workloads.draw(workload, TOKENS))
        case = Case(workload, lengths, HEADS, HEADS // _group(form), form.dim, form.dtype, device)
        *qkv, self.d_out = case.inputs()
        self.q, self.k, self.v = (x.requires_grad_() for x in qkv)
        self.layout = Layout.from_lengths(lengths).to(device)

    def forward(self, backend: str) -> Tensor:
        out: Tensor = attention(self.q, self.k, self.v, self.layout, backend=backend)
        return out

    def backward(self, out: Tensor) -> object:
        return torch.autograd.grad(out, (self.q, self.k, self.v), self.d_out)


def _time(
    device: torch.device,
    form: Form,
    contenders: Sequence[Any],
    task: Callable[[_Step, Any], timer.Task],
    seconds: float,
) -> list[Seconds]:
    """The contenders take turns, so they meet the same clocks."""
    times: list[Seconds] = [{} for _ in contenders]
    for workload in WORKLOADS:
        tasks = map(partial(task, _Step(workload, device, form)), contenders)
        for i, timing in timer.measure(dict(enumerate(tasks)), device, seconds=seconds).items():
            times[i][workload] = timing.median
    return times


def _group(form: Form) -> int:
    return _GROUP if form.grouped else 1
