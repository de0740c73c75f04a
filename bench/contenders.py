"""The kernels that run on a stand-in GPU. Each yields its output, and then its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

import packattn
from bench import fa2, fa4
from emulator import extension
from packattn.backend_checks.config import Inputs, Results
from packattn.bench.case import Case
from packattn.bench.contenders import form_of
from packattn.bench.contenders.repeated import Repetition

Passes: TypeAlias = Callable[[Case, Inputs], Iterator[Results]]


def _ours(case: Case, inputs: Inputs, **options: Any) -> Iterator[Results]:
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    out = packattn.attention(q, k, v, case.boundaries(), causal=case.causal, **options)
    yield {"out": out.detach()}
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), inputs.d_out)
    yield {"dq": dq, "dk": dk, "dv": dv}


def _cuda(case: Case, inputs: Inputs, deterministic: bool) -> Iterator[Results]:
    with extension.installed():
        yield from _ours(case, inputs, backend="cuda", deterministic=deterministic)


def _repeated(run: Passes, case: Case, inputs: Inputs) -> Iterator[Results]:
    """Each path of a tree as a document. Making and folding the copies launches nothing."""
    repetition = Repetition(case)
    copies = inputs.map(repetition.repeat)._replace(d_out=repetition.place_once(inputs.d_out))
    folds = repetition.average_copies, repetition.sum_copies
    for fold, results in zip(folds, run(repetition.documents, copies), strict=True):
        yield {name: fold(x) for name, x in results.items()}


KERNELS: dict[str, Passes] = {
    "flash-attn-2": fa2.run,
    "flash-attn-4": fa4.run,
    "cuda": partial(_cuda, deterministic=True),
    "cuda-nondet": partial(_cuda, deterministic=False),
    "triton": partial(_ours, backend="triton"),
}
CONTENDERS: dict[str, Passes] = KERNELS | {
    f"{name}-repeated": partial(_repeated, run) for name, run in KERNELS.items()
}
# For each architecture, the newest FlashAttention that has kernels for it.
PEERS = {"sm_80": "flash-attn-2", "sm_89": "flash-attn-2", "sm_90": "flash-attn-4"}
PEER_VERSIONS = {"flash-attn-2": fa2.source.VERSION, "flash-attn-4": fa4.package.VERSION}
_TAKE_TREES = ("triton",)


def why_unable(name: str, case: Case) -> str | None:
    if form_of(name):
        return None if case.has_trees else "it is for trees"
    if case.has_trees and name not in _TAKE_TREES:
        return f"it takes no trees; {name}-repeated runs their paths as documents"
    return None


def forms_for(case: Case, kernels: Sequence[str]) -> list[str]:
    """Each way in which these kernels can run the case."""
    names = (name for kernel in kernels for name in (kernel, f"{kernel}-repeated"))
    return [name for name in names if not why_unable(name, case)]
