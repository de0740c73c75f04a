"""The record of one attention call. Its fields define the options, and the op schema follows.

docs/extending.md has the steps for adding one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """One validated attention call. A field with a default is an option, and is off at its default.

    q, k and v share a dtype and a device, and have any strides. They are all
    `[tokens, heads, head_dim]` or all `[batch, row_length, heads, head_dim]`. `cu_seqlens` then
    index the flattened `batch * row_length` tokens, and only padding crosses a row's end.

    Segment `s` is tokens `cu_seqlens[s] : cu_seqlens[s + 1]`. Its first `seqused[s]` tokens are a
    document, and the rest are padding, as are the tokens from `cu_seqlens[-1]` on. Both are
    contiguous int32 on the device of q. Their check may still be in flight when a kernel starts,
    so kernels clamp them.

    Masks align bottom-right: query `i` of a document with `m` queries and `n` keys has position
    `p = i + n - m`, and sees the keys `p - window_left <= j <= p + window_right`.

    With `tree`, a query's keys are its segment's ancestors and then the segment itself, and
    positions count along that path. `window_right` then holds in bidirectional segments, and is 0
    in the others. Segments have no padding, and there is no `cu_seqlens_k`. A tree may span rows.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor  # [segments + 1]
    seqused_q: Tensor | None = None  # [segments]; None if no segment holds padding
    cu_seqlens_k: Tensor | None = None  # None for self-attention; then seqused_k is None too
    seqused_k: Tensor | None = None
    alibi_slopes: Tensor | None = None  # contiguous float32 [heads] or [segments, heads]
    sinks: Tensor | None = None  # contiguous float32 [heads]
    dropout_seed: Tensor | None = None  # int64 [1]; None if dropout_p is 0
    scale: float = 1.0  # finite; may be 0 or negative
    window_left: int = -1  # -1 is unbounded; below 2^31
    window_right: int = -1  # likewise; 0 for a causal call
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = True
    backend: str = "auto"  # the name that was asked for
    tree: Tensor | None = None  # contiguous; packattn/tree.py has its columns
    # New options go here, last: exported programs hold the order of the fields above.


# Each option, and the value at which it is off.
OPTIONS = {name: off for name, off in Call._field_defaults.items() if name != "backend"}

# The inputs that get a gradient, in the order that a backward returns them.
DIFFERENTIABLE = ("q", "k", "v", "sinks")

# So that a refusal names what the user passed.
_ARGUMENT_BEHIND = {
    "dropout_seed": "dropout_p",
    "tree": "a tree, as from_tree or from_groups gives",
}


class SupportedOptions:
    """The options that some code honours. It is refused any other, so a new one is never lost."""

    def __init__(self, *names: str) -> None:
        if unknown := set(names) - OPTIONS.keys():
            raise ValueError(f"Call has no option named {', '.join(sorted(unknown))}")
        self._names = names
        self._others = tuple(
            (index, name, OPTIONS[name])
            for index, name in enumerate(Call._fields)
            if name in OPTIONS and name not in names
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def why_refused(self, call: Call) -> str | None:
        for index, name, off in self._others:
            # By index and identity first, because every call of `attention` comes through here.
            if (value := call[index]) is not off and (off is None or value != off):
                return f"it does not take {_ARGUMENT_BEHIND.get(name, name)}"
        return None
