"""What a backend is given, and what it owes in return."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Call(NamedTuple):
    """One validated attention call. The fields are also the arguments of the torch ops.

    q, k and v share a dtype and a device, and have any strides. They are all
    `[tokens, heads, dim]` or all `[rows, length, heads, dim]`; in the second form offsets index
    the flattened `rows * length` tokens, and only padding crosses the end of a row.

    Slot `s` is tokens `offsets[s] : offsets[s + 1]`. Its first `used[s]` tokens are a document,
    and the rest are padding, as are the tokens from `offsets[-1]` on. Offsets and counts are
    contiguous int32 on the device of q. Their check may still be in flight when a kernel starts,
    so kernels clamp them.

    Query `i` of a document with `m` queries and `n` keys stands at `p = i + n - m`, and sees the
    keys `p - window_left <= j <= p + window_right`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor  # [slots + 1]
    q_used: Tensor | None  # [slots]; None if every slot is full
    kv_offsets: Tensor | None  # None if the keys lie as the queries do; then kv_used is None too
    kv_used: Tensor | None
    alibi_slopes: Tensor | None  # contiguous float32 [heads] or [slots, heads]
    sinks: Tensor | None  # contiguous float32 [heads]
    dropout_seed: Tensor | None  # int64 [1]; None if dropout_p is 0
    scale: float  # finite; may be 0 or negative
    window_left: int  # -1 is unbounded; below 2^31
    window_right: int  # likewise; 0 for a causal call
    softcap: float  # 0 is off
    dropout_p: float
    deterministic: bool


class Gradients(NamedTuple):
    """New contiguous tensors in the shapes and dtypes of the inputs, exactly 0 in padding."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None


class Backend(Protocol):
    """A module with these four functions. Any forward can be followed by any backward.

    `forward` and `backward` are never given a q or k with no elements.
    """

    def why_unusable(self, device: torch.device) -> str | None:
        """Why no call can run on `device`, or None."""

    def why_refused(self, call: Call) -> str | None:
        """Which argument of `call` is out of this backend's reach, or None."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The results, in new tensors like those of `empty_results`.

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
    *leading, heads, _ = q.shape
    lse_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    out = q.new_empty(*leading, heads, v.shape[-1])
    return out, q.new_empty(heads, math.prod(leading), dtype=lse_dtype)
