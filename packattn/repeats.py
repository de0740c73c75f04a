"""A model's layers repeat one call on a batch's `Layout`, so only the first is worked out in full.

Its checks and its choice of a backend read nothing but the layout and what `signature` holds. The
layout remembers their outcome, and a later call with that signature goes straight to the backend.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from torch import Tensor

from packattn import ops
from packattn.backends.call import Call
from packattn.layout import Layout, known_calls, segments_of

_MOST_KNOWN = 64  # for a layout that outlives its batch
_PLAIN_TYPES = (type(None), bool, int, float, str)


def signature(q: Tensor, k: Tensor, v: Tensor, keywords: Mapping[str, object]) -> Hashable:
    return (
        q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
        *keywords, *keywords.values(),
    )  # fmt: skip


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, key: Hashable
) -> tuple[Tensor, Tensor] | None:
    """The output and the LSE, or None if no earlier call had the signature `key`."""
    try:
        known = known_calls(layout).get(key)
    except TypeError:  # a keyword that has no hash, such as a list
        return None
    if known is None:
        return None
    backend, fields = known
    return ops.attend_eagerly(q, k, v, None, tuple.__new__(Call, (q, k, v, *fields)), backend)


def remember(call: Call, layout: Layout, key: Hashable, keywords: Mapping[str, object]) -> None:
    """Keeps a call that has just run, unless more than q, k and v could differ next time."""
    segments, known = segments_of(layout), known_calls(layout)
    fields = call[3:]
    tensors = (x for x in fields if isinstance(x, Tensor))
    if (
        len(known) < _MOST_KNOWN
        and call.backend != "reference"
        and all(
            x is segments.cu_seqlens or x is segments.seqused or x is segments.tree for x in tensors
        )
        and all(map(_is_plain, keywords.values()))
    ):
        known[key] = ops.backend_for(call), fields


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN_TYPES
