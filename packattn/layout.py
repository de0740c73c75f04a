"""Where the documents of a pack lie."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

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


class Prefixes(NamedTuple):
    """What the responses of each group see besides themselves."""

    queries: Layout  # a group's responses, taken as one document
    keys: Layout  # its prefix, in the same slot
    parents: Tensor  # int64 [slots]: the slot of each response's prefix, and -1 for a prefix
    longest: int  # prefix and one response together


class Layout:
    """The boundaries of a pack's documents. Build one for each batch, with a `from_` method.

    A layout is immutable and owns its tensors, so it is checked once however many layers use it.

    Tokens are divided into consecutive slots. A slot holds a document, or a run of padding that
    lies before one. Tokens after the last slot are padding too.
    """

    __slots__ = ("_fits", "_offsets", "_prefixes", "_shape", "_used")
    _offsets: Tensor  # int32 [slots + 1]
    _used: Tensor | None  # int32 [slots], 0 for padding; None if there is no padding slot
    _shape: tuple[int, ...] | None  # of the ids that it was built from
    _prefixes: Prefixes | None
    _fits: set[tuple[int, int]]  # each (tokens, row length) that it has been checked against

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "build a Layout with from_lengths, from_cu_seqlens, from_position_ids, "
            "from_segment_ids or from_groups"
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
        """From `[tokens]` or `[rows, length]`. Each run of one id is a document; 0 is padding.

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

    @classmethod
    def from_groups(cls, groups: Iterable[tuple[int, Iterable[int]]]) -> Layout:
        """From `[(prefix_length, [response_length, ...]), ...]`: a prefix, then its responses.

        A response sees its prefix and itself, and its positions continue from the prefix.
        """
        lengths: list[int] = []
        parents: list[int] = []
        queries, keys = [0], [0]  # two slots to a group: one to skip the prefix, one to attend
        used: list[tuple[int, int]] = []
        longest = 0
        for index, group in enumerate(groups):
            prefix, responses = _as_group(group, f"groups[{index}]")
            start, total = keys[-1], sum(responses)
            parents += [-1, *[len(lengths)] * len(responses)]
            lengths += [prefix, *responses]
            queries += [start + prefix, start + prefix + total]
            keys += [start, start + prefix + total]
            used += [(0, 0), (total, prefix)]
            longest = max(longest, prefix + max(responses, default=0))
        own = cls.from_lengths(lengths)
        with torch.inference_mode(False), torch.device("cpu"):
            q_used, kv_used = torch.tensor(used).view(-1, 2).unbind(1)
            prefixes = Prefixes(
                _build(torch.tensor(queries), q_used),
                _build(torch.tensor(keys), kv_used),
                torch.tensor(parents, dtype=torch.int64),
                longest,
            )
        return _assemble(own._offsets, None, None, prefixes, set())

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the slots' offsets, as int32 `[slots + 1]`.

        Code that sees only these takes padding between documents for a document of its own.
        """
        if self._prefixes is not None:
            raise ValueError(
                "offsets cannot express shared prefixes, so this layout has no cu_seqlens; "
                "pass the Layout itself"
            )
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
        slot, position, real = slot_of_each_token(self._offsets, self._used, count)
        if self._prefixes is not None:
            position += F.pad(self._offsets.diff(), (0, 1))[self._parent_of(slot, self._prefixes)]
        return (position * real).view(shape)

    def target_indices(self) -> tuple[Tensor, Tensor]:
        """`(sources, targets)`: the logits at `sources[i]` predict the token at `targets[i]`.

        Every token but a document's first is a target. With shared prefixes, a prefix's last token
        is the source for the first token of each response. On a GPU this syncs.
        """
        tokens = int(self._offsets[-1])
        targets = self.position_ids(tokens).nonzero()[:, 0]
        if self._prefixes is None:
            return targets - 1, targets
        slot, position, _ = slot_of_each_token(self._offsets, self._used, tokens)
        prefix_stop = self._offsets[self._parent_of(slot[targets], self._prefixes) + 1]
        return torch.where(position[targets] == 0, prefix_stop, targets) - 1, targets

    def to(self, device: Device, *, non_blocking: bool = False) -> Layout:
        # A copy to the host must land before anyone reads it.
        non_blocking = non_blocking and self.device.type == "cpu"
        return self._moved(lambda x: x.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Layout:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._moved(Tensor.pin_memory)

    def validate(self, tokens: int | None = None) -> None:
        """Raise `ValueError`, naming the entry, if the offsets are bad or pass `tokens`. Syncs."""
        limit = MAX_TOKENS if tokens is None else tokens
        used = None if self._used is None else self._used.cpu()
        check_offsets(self._offsets.cpu(), used, limit, limit, "cu_seqlens")

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Layout:
        with torch.inference_mode(False):
            offsets = move(self._offsets)
            if offsets is self._offsets:
                return self
            used = None if self._used is None else move(self._used)
            prefixes = self._prefixes
            if prefixes is not None:
                queries, keys, parents, longest = prefixes
                prefixes = Prefixes(queries._moved(move), keys._moved(move), move(parents), longest)
        return _assemble(offsets, used, self._shape, prefixes, set(self._fits))

    @staticmethod
    def _parent_of(slot: Tensor, prefixes: Prefixes) -> Tensor:
        return F.pad(prefixes.parents, (0, 1), value=-1)[slot]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Layout is immutable; build a new one")

    def __reduce__(self) -> tuple[object, ...]:
        return _assemble, (self._offsets, self._used, self._shape, self._prefixes, set())

    def __repr__(self) -> str:
        slots = len(self._offsets) - 1
        if self._prefixes is not None:
            return f"Layout({slots} prefixes and responses, device='{self.device}')"
        if self.device.type != "cpu" or slots > 16:
            return f"Layout({slots} slots, device='{self.device}')"
        lengths = "" if self._used is None else f", lengths={self._used.tolist()}"
        return f"Layout(cu_seqlens={self._offsets.tolist()}{lengths})"


Boundaries: TypeAlias = Layout | Tensor | Sequence[int]


def _build(offsets: Tensor, used: Tensor | None = None, shape: torch.Size | None = None) -> Layout:
    # Autograd cannot save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        offsets = offsets.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        used = None if used is None else used.to(torch.int32, copy=True).contiguous()
    if shape is None:
        return _assemble(offsets, used, None, None, set())
    tokens = shape.numel()
    return _assemble(offsets, used, tuple(shape), None, {(tokens, tokens), (tokens, shape[-1])})


def _assemble(
    offsets: Tensor,
    used: Tensor | None,
    shape: tuple[int, ...] | None,
    prefixes: Prefixes | None,
    fits: set[tuple[int, int]],
) -> Layout:
    """Pickles name this function and its arguments, so both have to stay."""
    layout = object.__new__(Layout)
    for name, value in zip(Layout.__slots__, (fits, offsets, prefixes, shape, used), strict=True):
        object.__setattr__(layout, name, value)
    return layout


def _as_group(group: Any, name: str) -> tuple[int, list[int]]:
    try:
        prefix, responses = group
        lengths = [operator.index(length) for length in (prefix, *responses)]
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be (prefix_length, [response_length, ...]) in integers, got {group!r}"
        ) from None
    if min(lengths) < 0:
        raise ValueError(f"{name} must not hold a negative length, got {group!r}")
    return lengths[0], lengths[1:]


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
