"""The checks and timings of `packattn tune`. Each runs in a worker, under the tiles it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packattn.api import attention
from packattn.backend_checks import checks_for, tree_checks_for
from packattn.backend_checks.config import BackendConfig, Mismatch
from packattn.backends import cuda, triton
from packattn.backends.triton.tiles import TileSet
from packattn.backends.tuning import TuningKey
from packattn.bench import timer, workloads
from packattn.bench.case import Case
from packattn.layout import Layout

TilesByHeadDim = Mapping[int, TileSet]
Seconds = dict[str, float]  # by workload

WORKLOADS = ("sst2", "gsm8k", "wikipedia", "openchat")
TOKENS, HEADS = 16384, 32
_GQA_GROUP = 4
_THREADS = 2  # for the float64 reference, of which several run at once


def check(backend: str, device: torch.device, key: TuningKey, tiles: TilesByHeadDim) -> None:
    torch.set_num_threads(_THREADS)
    if backend == "cuda":
        cuda.probe_tma(device)
    else:
        triton.use_tiles(tiles)
    config = BackendConfig(
        backend, device, key.dtype, key.head_dim, heads=2 * _group(key), kv_heads=2
    )
    _run(checks_for(config), key)


def _run(checks: Mapping[str, Callable[[], None]], key: TuningKey) -> None:
    for title, run in checks.items():
        try:
            run()
        except Mismatch as mismatch:
            raise Mismatch(f"{key}, {title}: {mismatch}") from None


def check_with_options(device: torch.device, key: TuningKey, tiles: TilesByHeadDim) -> None:
    """Options take registers and shared memory, so tiles that fit without them may not launch."""
    check("triton", device, key, tiles)
    config = BackendConfig("triton", device, key.dtype, key.head_dim, heads=_group(key))
    _run(tree_checks_for(config), key)
    per_head = torch.ones(config.heads, device=device)
    results = config.run(
        config.inputs(200), [0, 20, 200], cu_seqlens_k=[0, 30, 200], softcap=30.0,
        alibi_slopes=per_head, sinks=per_head, dropout_p=0.1, causal=False,
    )  # fmt: skip
    if not all(x.isfinite().all() for x in results.values()):
        raise Mismatch(f"{key}, with every option: a result is not finite")


def time_backends(
    backends: Sequence[str], device: torch.device, key: TuningKey, tiles: TilesByHeadDim
) -> dict[str, Seconds]:
    """Causal forward plus backward."""
    if "triton" in backends:
        triton.use_tiles(tiles)

    def task(step: _TrainingStep, backend: str) -> timer.Task:
        return lambda: step.backward(step.forward(backend))

    return dict(zip(backends, _time(device, key, backends, task, seconds=0.3), strict=True))


def time_tiles(
    candidates: Sequence[TileSet], device: torch.device, key: TuningKey, is_backward: bool
) -> list[Seconds]:
    """One pass of `triton`, with each set of tiles."""

    def task(step: _TrainingStep, tiles: TileSet) -> timer.Task:
        def prepare() -> Tensor:
            triton.use_tiles({key.head_dim: tiles})
            return step.forward("triton")

        return timer.Staged(
            prepare, step.backward if is_backward else lambda _: step.forward("triton")
        )

    return _time(device, key, candidates, task, seconds=0.2)


class _TrainingStep:
    """The inputs of one workload, and the two passes over them."""

    def __init__(self, workload: str, device: torch.device, key: TuningKey) -> None:
        lengths = tuple(workloads.draw(workload, TOKENS))
        case = Case(
            workload,
            lengths,
            heads=HEADS,
            kv_heads=HEADS // _group(key),
            head_dim=key.head_dim,
            dtype=key.dtype,
            device=device,
        )
        inputs = case.inputs()
        self.q, self.k, self.v = (x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
        self.d_out = inputs.d_out
        self.layout = Layout.from_lengths(lengths).to(device)

    def forward(self, backend: str) -> Tensor:
        out: Tensor = attention(self.q, self.k, self.v, self.layout, backend=backend)
        return out

    def backward(self, out: Tensor) -> object:
        return torch.autograd.grad(out, (self.q, self.k, self.v), self.d_out)


def _time(
    device: torch.device,
    key: TuningKey,
    contenders: Sequence[Any],
    task: Callable[[_TrainingStep, Any], timer.Task],
    seconds: float,
) -> list[Seconds]:
    """The contenders take turns, so that drift in the GPU's clock affects them alike."""
    times: list[Seconds] = [{} for _ in contenders]
    for workload in WORKLOADS:
        tasks = map(partial(task, _TrainingStep(workload, device, key)), contenders)
        for i, timing in timer.measure(dict(enumerate(tasks)), device, seconds=seconds).items():
            times[i][workload] = timing.median
    return times


def _group(key: TuningKey) -> int:
    return _GQA_GROUP if key.gqa else 1
