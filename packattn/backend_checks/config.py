"""One backend at one dtype and head shape, its inputs, and a forward and backward through it."""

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
    """A backend, or a contender in the benchmark, gave a wrong result."""


class Inputs(NamedTuple):
    """Of a forward and backward pass."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None

    @classmethod
    def draw(
        cls,
        generator: torch.Generator,
        dtype: torch.dtype,
        *,
        q: tuple[int, int, int],
        v: tuple[int, int, int],
    ) -> Inputs:
        """Standard normal values on the generator's device. `q` and `v` give the four shapes."""
        (tokens, heads, head_dim), (kv_tokens, kv_heads, head_dim_v) = q, v
        shapes = q, (kv_tokens, kv_heads, head_dim), v, (tokens, heads, head_dim_v)
        device = generator.device
        return cls(*(torch.randn(s, generator=generator, device=device).to(dtype) for s in shapes))

    def map(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        """`function` of each `[tokens, heads, head_dim]` tensor. `d_lse` stays as it is."""
        q, k, v, d_out = map(function, (self.q, self.k, self.v, self.d_out))
        return Inputs(q, k, v, d_out, self.d_lse)


class BackendConfig(NamedTuple):
    backend: str
    device: torch.device
    dtype: torch.dtype
    head_dim: int = 64
    heads: int = 2
    kv_heads: int = 1
    head_dim_v: int | None = None

    def inputs(self, tokens: int, kv_tokens: int | None = None, seed: int = 0) -> Inputs:
        """Drawn on the CPU, so that a seed gives the same values on every device."""
        inputs = Inputs.draw(
            torch.Generator().manual_seed(seed),
            self.dtype,
            q=(tokens, self.heads, self.head_dim),
            v=(
                tokens if kv_tokens is None else kv_tokens,
                self.kv_heads,
                self.head_dim_v or self.head_dim,
            ),
        )
        return inputs.map(lambda x: x.to(self.device))

    def run(self, inputs: Inputs, cu_seqlens: Boundaries, **options: Any) -> Results:
        given_sinks = options.pop("sinks", None)

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
            return api.run(q, k, v, cu_seqlens, **options, sinks=sinks, backend=self.backend)

        with _fresh_memory_holds_nan():
            return differentiate(attend, inputs, given_sinks)


def differentiate(
    attend: Callable[..., tuple[Tensor, Tensor]], inputs: Inputs, sinks: Tensor | None
) -> Results:
    """A forward and backward through `attend(q, k, v, sinks)`, which returns `(out, lse)`."""
    sources = {"dq": inputs.q, "dk": inputs.k, "dv": inputs.v, "dsinks": sinks}
    leaves = {name: x.detach().requires_grad_() for name, x in sources.items() if x is not None}
    out, lse = attend(*map(leaves.get, sources))
    if inputs.d_lse is None:
        gradients = torch.autograd.grad(out, [*leaves.values()], inputs.d_out)
    else:
        gradients = torch.autograd.grad(
            (out, lse), [*leaves.values()], (inputs.d_out, inputs.d_lse)
        )
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, gradients, strict=True))}


@contextmanager
def _fresh_memory_holds_nan() -> Iterator[None]:
    """In deterministic mode, torch fills what `empty` returns with NaN."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
