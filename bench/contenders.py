"""The kernels that run on a stand-in GPU. Each yields its output, and then its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import packattn
from bench import fa2, fa4
from emulator import extension
from packattn.backend_checks.config import Inputs, Results
from packattn.bench.case import Case


def _ours(case: Case, inputs: Inputs, **options: Any) -> Iterator[Results]:
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    out = packattn.attention(q, k, v, case.offsets, causal=case.causal, **options)
    yield {"out": out.detach()}
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), inputs.d_out)
    yield {"dq": dq, "dk": dk, "dv": dv}


def _cuda(case: Case, inputs: Inputs, deterministic: bool) -> Iterator[Results]:
    with extension.installed():
        yield from _ours(case, inputs, backend="cuda", deterministic=deterministic)


CONTENDERS: dict[str, Callable[[Case, Inputs], Iterator[Results]]] = {
    "flash-attn-2": fa2.run,
    "flash-attn-4": fa4.run,
    "cuda": partial(_cuda, deterministic=True),
    "cuda-nondet": partial(_cuda, deterministic=False),
    "triton": partial(_ours, backend="triton"),
}
# For each architecture, the newest FlashAttention that has kernels for it.
PEERS = {"sm_80": "flash-attn-2", "sm_89": "flash-attn-2", "sm_90": "flash-attn-4"}
PEER_VERSIONS = {"flash-attn-2": fa2.source.VERSION, "flash-attn-4": fa4.package.VERSION}
