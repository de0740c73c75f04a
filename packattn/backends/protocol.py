"""The interface that every backend implements."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packattn.backends.call import Call, SupportedOptions


class Gradients(NamedTuple):
    """New contiguous tensors in the shapes and dtypes of the inputs, exactly 0 in padding."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None


class Backend(Protocol):
    """A module with these members. Any backend's forward can be followed by any one's backward.

    `forward` and `backward` are never given a q or k with no elements.
    """

    SUPPORTS: SupportedOptions  # a call with any other option never reaches the backend

    def why_unusable(self, device: torch.device) -> str | None:
        """Why no call can run on `device`, or None."""

    def why_refused(self, call: Call) -> str | None:
        """Which dtype, shape or value in `call` the backend cannot take, or None."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output and the LSE, in new tensors like those of `empty_results`.

        Padding, and a query that sees no key, get an output of 0 and an LSE of minus infinity.
        """

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        """`d_out` has any strides. `out`, `lse` and `d_lse` are contiguous."""


def token_count(x: Tensor) -> int:
    shape = x.shape
    return shape[0] if len(shape) == 3 else shape[0] * shape[1]


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the natural-log LSE as `[heads, tokens]` (float64 only for float64 input)."""
    shape, head_dim_v = q.shape, v.shape[-1]
    lse_dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
    # Sizes go as separate integers, which torch parses in half the time of a tuple.
    if len(shape) == 3:
        tokens, heads, _ = shape
        return q.new_empty(tokens, heads, head_dim_v), q.new_empty(heads, tokens, dtype=lse_dtype)
    batch, length, heads, _ = shape
    out = q.new_empty(batch, length, heads, head_dim_v)
    return out, q.new_empty(heads, batch * length, dtype=lse_dtype)
