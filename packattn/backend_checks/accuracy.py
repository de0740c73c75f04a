"""FlashAttention's rule: the error against float64 is at most twice that of plain torch.

On a few tokens plain torch can be exact by luck, so a rounding or two of the largest value is
allowed as well. A kernel that loses one key of hundreds passes this rule; `counting` catches that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packattn import api
from packattn.arguments import build_call
from packattn.backend_checks.config import BackendConfig, Inputs, Mismatch, Results, differentiate
from packattn.layout import Boundaries, Layout, segments_of

# Sums are float32 throughout, so there the order of summation shows in the result.
_ROUNDINGS = {torch.bfloat16: 1, torch.float16: 1, torch.float32: 16, torch.float64: 64}
_LSE_TOLERANCE = 1e-4


def check(config: BackendConfig, layout: Boundaries, tokens: int, **options: Any) -> None:
    inputs = config.inputs(tokens)
    compare(config.run(inputs, layout, **options), inputs, layout, **options)


def compare(results: Results, inputs: Inputs, layout: Boundaries, **options: Any) -> None:
    dtype = inputs.q.dtype
    exact = dense(inputs, layout, torch.float64, **options)
    plain = dense(inputs, layout, dtype, **options)
    for name, expected in exact.items():
        size = max(_largest(expected.nan_to_num(neginf=0)), 1.0)
        if name == "lse":
            bound = _LSE_TOLERANCE * size
        else:
            bound = 2 * _largest(plain[name] - expected)
            bound += _ROUNDINGS[dtype] * torch.finfo(dtype).eps * size
        require_close(name, results[name], expected, bound)


def dense(inputs: Inputs, layout: Boundaries, dtype: torch.dtype, **options: Any) -> Results:
    """The reference, with every step of it in `dtype`. It runs on the CPU, which has float64."""
    prefixes = segments_of(layout).prefixes if isinstance(layout, Layout) else None
    parents = None if prefixes is None else prefixes.parents.cpu()
    options = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in options.items()}
    given_sinks = options.pop("sinks", None)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        call = build_call(q, k, v, layout, **options, sinks=sinks)
        return api.dense(call, parents, dtype)

    q, k, v, d_out = (x.cpu().to(dtype) for x in inputs[:4])
    d_lse = None if inputs.d_lse is None else inputs.d_lse.cpu().to(dtype)
    return differentiate(attend, Inputs(q, k, v, d_out, d_lse), given_sinks)


def require_close(name: str, found: Tensor, expected: Tensor, bound: float) -> None:
    found = found.cpu()
    if found.shape != expected.shape:
        raise Mismatch(f"{name} has shape {list(found.shape)}, not {list(expected.shape)}")
    wrong = ~((found == expected) | ((found - expected).abs() <= bound))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{name}{list(at)} is {found[at]:.6g}, and should be within {bound:.2g} of "
            f"{expected[at]:.6g}; {int(wrong.sum())} entries are wrong"
        )


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0
