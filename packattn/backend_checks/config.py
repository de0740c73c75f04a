"""One backend in one configuration, and a forward and backward pass through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn import api
from packattn.layout import Boundaries

Results = dict[str, Tensor]  # out, lse, dq, dk, dv, and dsinks where there are sinks


class Mismatch(AssertionError):
    """A backend gave a wrong result."""


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None


class BackendConfig(NamedTuple):
    backend: str
    device: torch.device
    dtype: torch.dtype
    dim: int = 64
    heads: int = 2
    kv_heads: int = 1
    v_dim: int | None = None

    def inputs(self, tokens: int, kv_tokens: int | None = None, seed: int = 0) -> Inputs:
        kv_tokens, v_dim = tokens if kv_tokens is None else kv_tokens, self.v_dim or self.dim
        shapes = (
            (tokens, self.heads, self.dim),
            (kv_tokens, self.kv_heads, self.dim),
            (kv_tokens, self.kv_heads, v_dim),
            (tokens, self.heads, v_dim),
        )
        generator = torch.Generator().manual_seed(seed)
        draws = (torch.randn(shape, generator=generator) for shape in shapes)
        return Inputs(*(draw.to(self.device, self.dtype) for draw in draws))

    def run(self, inputs: Inputs, cu_seqlens: Boundaries, **options: Any) -> Results:
        given_sinks = options.pop("sinks", None)

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
            return api.run(q, k, v, cu_seqlens, **options, sinks=sinks, backend=self.backend)

        with _fresh_memory_holds_nan():
            return differentiate(attend, inputs, given_sinks)


def differentiate(
    attend: Callable[..., tuple[Tensor, Tensor]], inputs: Inputs, sinks: Tensor | None
) -> Results:
    leaves = [x.detach().requires_grad_() for x in (*inputs[:3], sinks) if x is not None]
    out, lse = attend(*leaves[:3], None if sinks is None else leaves[3])
    if inputs.d_lse is None:
        gradients = torch.autograd.grad(out, leaves, inputs.d_out)
    else:
        gradients = torch.autograd.grad((out, lse), leaves, (inputs.d_out, inputs.d_lse))
    names = "out", "lse", "dq", "dk", "dv", "dsinks"
    return dict(zip(names, (out.detach(), lse.detach(), *gradients), strict=False))


@contextmanager
def _fresh_memory_holds_nan() -> Iterator[None]:
    """In deterministic mode, torch fills what `empty` returns with NaN."""
    was = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(was)
