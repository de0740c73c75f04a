"""Where the documents of a pack lie."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.offsets import (
    MAX_TOKENS,
    as_integer_tensor,
    as_offsets_tensor,
    check_offsets,
    require,
    slot_of_each_token,
)

Device: TypeAlias = "torch.device | str | int"


class Layout:
    """The boundaries of a pack's documents. Build one for each batch, with a `from_` method.

    A layout is immutable and owns its tensors, so it is checked once however many layers use it.

    Tokens are divided into consecutive slots. A slot holds a document, or a run of padding that
    lies before one. Tokens after the last slot are padding too.
    """

    __slots__ = ("_fits", "_offsets", "_shape", "_used")
    _offsets: Tensor  # int32 [slots + 1]
    _used: Tensor | None  # int32 [slots], 0 for padding; None if there is no padding slot
    _shape: tuple[int, ...] | None  # of the ids that it was built from
    _fits: set[tuple[int, int]]  # each (tokens, row length) that it has been checked against

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "build a Layout with from_lengths, from_cu_seqlens, from_position_ids or "
            "from_segment_ids"
        )

    @classmethod
    def from_lengths(cls, lengths: Iterable[int] | Tensor) -> Layout:
        """Documents of these lengths, end to end. A length may be 0."""
        counts = as_integer_tensor(lengths, "lengths").long()
        if counts.ndim != 1:
            raise ValueError(f"lengths must have one dimension, got shape {list(counts.shape)}")
        require(
            (counts >= 0) & (counts <= MAX_TOKENS),
            "lengths must be from 0 to 2^31 - 1",
            lambda i: f"lengths[{i}] is {int(counts[i])}",
        )
        offsets = F.pad(counts.cumsum(0), (1, 0))
        require(offsets[-1:] <= MAX_TOKENS, "lengths must add up to fewer than 2^31 tokens")
        return _build(offsets)

    @classmethod
    def from_cu_seqlens(cls, offsets: Sequence[int] | Tensor) -> Layout:
        """Document `d` is tokens `offsets[d] : offsets[d + 1]`. The offsets are copied."""
        tensor = as_offsets_tensor(offsets, "cu_seqlens")
        check_offsets(tensor, None, MAX_TOKENS, MAX_TOKENS, "cu_seqlens")
        return _build(tensor)

    @classmethod
    def from_position_ids(cls, ids: Any, *, max_documents: int | None = None) -> Layout:
        """From `[tokens]` or `[rows, length]`. A row, or any step other than +1, starts a document.

        On a GPU this syncs once, to count the documents, unless `max_documents` bounds the count.
        """
        ids = _as_ids(ids, "position_ids")
        starts = torch.ones_like(ids, dtype=torch.bool)
        starts[..., 1:] = ids.diff() != 1
        return _build(_offsets_of(starts.flatten(), _bound(max_documents)), None, ids.shape)

    @classmethod
    def from_segment_ids(cls, ids: Any, *, max_documents: int | None = None) -> Layout:
        """From `[tokens]` or `[rows, length]`. A run of one id in a row is a document; 0 is padding.

        An attention mask of ones and zeros is a special case. On a GPU this syncs once, unless
        `max_documents` bounds the count.
        """
        ids = _as_ids(ids, "segment_ids", allow_bool=True)
        flat = ids.flatten()
        require(flat >= 0, "segment_ids must not be negative", lambda i: f"entry {i} is {flat[i]}")
        starts = torch.ones_like(ids, dtype=torch.bool)
        starts[..., 1:] = ids.diff() != 0
        real = flat != 0
        starts = starts.flatten()
        starts[1:] &= real[1:] | real[:-1]  # one run of padding may span rows
        bound = _bound(max_documents)
        if bound is not None:
            found = (starts & real).sum()
            require(found[None] <= bound, f"the ids hold more than max_documents={bound} documents")
        if not flat.numel():
            return _build(flat.new_zeros(1), None, ids.shape)

        # The last slot ends at the last real token, and what follows needs no slot.
        index = torch.arange(len(flat), device=flat.device)
        end = ((index + 1) * real).max()
        offsets = _offsets_of(starts & (index < end), None if bound is None else 2 * bound)
        offsets = torch.minimum(offsets, end)
        used = offsets.diff() * real[offsets[:-1].clamp(max=len(flat) - 1)]
        gapless = flat.device.type == "cpu" and bound is None and bool(used.all())
        return _build(offsets, None if gapless else used, ids.shape)

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the slots' offsets, as int32 `[slots + 1]`.

        Code that sees only these takes padding between documents for a document of its own.
        """
        return self._offsets.clone()

    @property
    def lengths(self) -> Tensor:
        """The length of the document in each slot, as int32 `[slots]`. Padding has length 0."""
        return self._offsets.diff() if self._used is None else self._used.clone()

    @property
    def device(self) -> torch.device:
        return self._offsets.device

    def position_ids(self, tokens: int | None = None) -> Tensor:
        """Each token's position in its document, as int64, and 0 in padding.

        The result is `[tokens]` if that is given. Otherwise it has the shape of the ids that the
        layout came from, or else ends with the last document, which on a GPU takes a sync.
        """
        if tokens is not None:
            check_offsets(self._offsets, self._used, tokens, tokens, "cu_seqlens")
        shape = (tokens,) if tokens is not None else self._shape or (int(self._offsets[-1]),)
        count = torch.Size(shape).numel()
        _, position, real = slot_of_each_token(self._offsets, self._used, count)
        return (position * real).view(shape)

    def to(self, device: Device, *, non_blocking: bool = False) -> Layout:
        # A copy to the host must land before anyone reads it.
        non_blocking = non_blocking and self.device.type == "cpu"
        with torch.inference_mode(False):
            offsets = self._offsets.to(device, non_blocking=non_blocking)
            if offsets is self._offsets:
                return self
            used = None if self._used is None else self._used.to(device, non_blocking=non_blocking)
        return _assemble(offsets, used, self._shape, set(self._fits))

    def pin_memory(self) -> Layout:
        """What `DataLoader(pin_memory=True)` calls."""
        used = None if self._used is None else self._used.pin_memory()
        return _assemble(self._offsets.pin_memory(), used, self._shape, set(self._fits))

    def validate(self, tokens: int | None = None) -> None:
        """Raise `ValueError`, naming the entry, if the offsets are bad or pass `tokens`. Syncs."""
        limit = MAX_TOKENS if tokens is None else tokens
        used = None if self._used is None else self._used.cpu()
        check_offsets(self._offsets.cpu(), used, limit, limit, "cu_seqlens")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Layout is immutable; build a new one")

    def __reduce__(self) -> tuple[object, ...]:
        return _assemble, (self._offsets, self._used, self._shape, set())

    def __repr__(self) -> str:
        slots = len(self._offsets) - 1
        if self.device.type != "cpu" or slots > 16:
            return f"Layout({slots} slots, device='{self.device}')"
        lengths = "" if self._used is None else f", lengths={self._used.tolist()}"
        return f"Layout(cu_seqlens={self._offsets.tolist()}{lengths})"


Boundaries: TypeAlias = Layout | Tensor | Sequence[int]


def _build(offsets: Tensor, used: Tensor | None = None, shape: torch.Size | None = None) -> Layout:
    # Autograd cannot save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        offsets = offsets.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        used = None if used is None else used.to(torch.int32, copy=True)
    if shape is None:
        return _assemble(offsets, used, None, set())
    tokens = shape.numel()
    return _assemble(offsets, used, tuple(shape), {(tokens, tokens), (tokens, shape[-1])})


def _assemble(
    offsets: Tensor, used: Tensor | None, shape: tuple[int, ...] | None, fits: set[tuple[int, int]]
) -> Layout:
    layout = object.__new__(Layout)
    for name, value in ("_offsets", offsets), ("_used", used), ("_shape", shape), ("_fits", fits):
        object.__setattr__(layout, name, value)
    return layout


def _as_ids(ids: Any, name: str, allow_bool: bool = False) -> Tensor:
    tensor = as_integer_tensor(ids, name, allow_bool).long()
    if tensor.ndim not in (1, 2):
        raise ValueError(
            f"{name} must be [tokens] or [rows, length], got shape {list(tensor.shape)}. "
            "With positions on several axes, give the lengths to Layout.from_lengths"
        )
    if tensor.numel() > MAX_TOKENS:
        raise ValueError(f"{name} must hold fewer than 2^31 tokens, got {tensor.numel()}")
    return tensor


def _bound(max_documents: int | None) -> int | None:
    if max_documents is not None and operator.index(max_documents) < 1:
        raise ValueError(f"max_documents must be at least 1, got {max_documents}")
    return max_documents


def _offsets_of(starts: Tensor, slots: int | None) -> Tensor:
    """Where `starts` is true, then its length. With `slots`, empty ones make up that number."""
    if slots is None:
        return F.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts))
    require(starts.sum()[None] <= slots, f"the ids hold more than max_documents={slots} documents")
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, slots + 2, device=starts.device))
