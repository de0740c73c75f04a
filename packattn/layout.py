"""Where the documents of a pack lie.

Users see `Layout`. The rest of the package reads one through `segments_of`, and builds one from
offsets that it has checked itself with `build_layout`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn import tree as trees
from packattn.offsets import (
    MAX_TOKENS,
    as_integer_tensor,
    as_offsets_tensor,
    check_offsets,
    require,
)
from packattn.torch_private import register_pytree

DeviceLike: TypeAlias = "torch.device | str | int"


class Segments(NamedTuple):
    """What a `Layout` holds. The tensors are its own, so nothing may write to them."""

    cu_seqlens: Tensor  # int32 [segments + 1]
    seqused: Tensor | None  # int32 [segments], 0 for padding; None if no segment is padding
    shape: tuple[int, ...] | None  # of the ids that it was built from
    tree: Tensor | None  # the table of tree.py; None if each segment is a document of its own
    checked_sizes: set[tuple[int, int]]  # each (tokens, row length) that it is known to fit

    def locate_tokens(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each token: its segment, its position there, and whether it is in a document."""
        token = torch.arange(tokens, device=self.cu_seqlens.device)
        segment = torch.searchsorted(self.cu_seqlens.long(), token, right=True) - 1
        position = token - self.cu_seqlens[segment]
        lengths = self.cu_seqlens.diff() if self.seqused is None else self.seqused
        return segment, position, position < F.pad(lengths, (0, 1))[segment]

    def find_targets(self, tokens: int) -> Tensor:
        """For each token, whether there is one before it on its path that does not see it."""
        segment, position, real = self.locate_tokens(tokens)
        if self.tree is None:
            return real & (position > 0)
        has_ancestors = self.tree[segment, trees.POSITION] > 0
        is_causal = self.tree[segment, trees.BIDIRECTIONAL] == 0
        return real & torch.where(position == 0, has_ancestors, is_causal)


class Layout:
    """The boundaries of a pack's documents. Build one for each batch, with a `from_` method.

    A layout is immutable and owns its tensors, so it is checked once however many layers use it.

    Tokens are divided into consecutive segments, each a document and any padding after it. Padding
    between documents gets a segment whose document is empty. Tokens past the last are padding too.
    In a tree, a document is a path of several segments.
    """

    __slots__ = ("__weakref__", "_known_calls", "_segments")
    _segments: Segments
    _known_calls: dict[Hashable, Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "build a Layout with from_lengths, from_cu_seqlens, from_position_ids, "
            "from_segment_ids, from_groups or from_tree"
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
        return build_layout(offsets)

    @classmethod
    def from_cu_seqlens(cls, offsets: Sequence[int] | Tensor) -> Layout:
        """Document `d` is tokens `offsets[d] : offsets[d + 1]`. The offsets are copied."""
        tensor = as_offsets_tensor(offsets, "cu_seqlens")
        check_offsets(tensor, None, MAX_TOKENS, MAX_TOKENS, "cu_seqlens")
        return build_layout(tensor)

    @classmethod
    def from_position_ids(cls, ids: Any, *, max_documents: int | None = None) -> Layout:
        """From `[tokens]` or `[rows, length]`. A row, or any step other than +1, starts a document.

        On a GPU this syncs once, to count the documents, unless `max_documents` bounds the count.
        """
        ids = _as_ids(ids, "position_ids")
        starts = torch.ones_like(ids, dtype=torch.bool)
        starts[..., 1:] = ids.diff() != 1
        return build_layout(_offsets_of(starts.flatten(), _bound(max_documents)), None, ids.shape)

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
            return build_layout(flat.new_zeros(1), None, ids.shape)

        # The last segment ends at the last real token, and what follows needs no segment.
        index = torch.arange(len(flat), device=flat.device)
        end = ((index + 1) * real).max()
        offsets = _offsets_of(starts & (index < end), None if bound is None else 2 * bound)
        offsets = torch.minimum(offsets, end)
        seqused = offsets.diff() * real[offsets[:-1].clamp(max=len(flat) - 1)]
        gapless = flat.device.type == "cpu" and bound is None and bool(seqused.all())
        return build_layout(offsets, None if gapless else seqused, ids.shape)

    @classmethod
    def from_groups(cls, groups: Iterable[tuple[int, Iterable[int]]]) -> Layout:
        """From `[(prefix_length, [response_length, ...]), ...]`: a prefix, then its responses.

        A response sees its prefix and itself, and its positions continue from the prefix.
        """
        lengths: list[int] = []
        parents: list[int] = []
        for index, group in enumerate(groups):
            prefix, responses = _as_group(group, f"groups[{index}]")
            parents += [-1, *[len(lengths)] * len(responses)]
            lengths += [prefix, *responses]
        return _build_tree(lengths, parents, [0] * len(lengths))

    @classmethod
    def from_tree(
        cls,
        lengths: Iterable[int] | Tensor,
        parents: Iterable[int] | Tensor,
        *,
        bidirectional: Iterable[bool] | Tensor | None = None,
    ) -> Layout:
        """Segments end to end, in depth-first order. Each path from a root is a document.

        A token sees all of its segment's ancestors, and its own segment causally. Positions count
        along the path. The layout is built on the host, so tensors on a GPU take a sync.

        Args:
            lengths: The tokens of each segment, which may be 0. The layout is on their device.
            parents: For each segment an earlier one, or -1 if it is a root.
            bidirectional: For each segment, whether its tokens see all of it.
        """
        given = as_integer_tensor(lengths, "lengths")
        counts = _per_segment(given, "lengths")
        parents = _per_segment(as_integer_tensor(parents, "parents"), "parents", len(counts))
        flags = [0] * len(counts)
        if bidirectional is not None:
            marks = as_integer_tensor(bidirectional, "bidirectional", allow_bool=True).cpu()
            flags = _per_segment(marks, "bidirectional", len(counts))
            require(
                (marks == 0) | (marks == 1),
                "bidirectional must hold a bool for each segment",
                lambda i: f"bidirectional[{i}] is {flags[i]}",
            )
        return _build_tree(counts, parents, flags).to(given.device)

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the segments' offsets, as int32 `[segments + 1]`.

        Code that sees only these takes padding between documents for a document of its own.
        """
        if self._segments.tree is not None:
            raise ValueError(
                "offsets cannot express shared prefixes or a tree, so this layout has no "
                "cu_seqlens; pass the Layout itself"
            )
        return self._segments.cu_seqlens.clone()

    @property
    def lengths(self) -> Tensor:
        """The real tokens of each segment, as int32 `[segments]`. Padding has length 0."""
        cu_seqlens, seqused = self._segments.cu_seqlens, self._segments.seqused
        return cu_seqlens.diff() if seqused is None else seqused.clone()

    @property
    def device(self) -> torch.device:
        return self._segments.cu_seqlens.device

    def position_ids(self, tokens: int | None = None) -> Tensor:
        """Each token's position in its document, as int64, and 0 in padding.

        The result is `[tokens]` if that is given. Otherwise it has the shape of the ids that the
        layout came from, or else ends with the last document, which on a GPU takes a sync.
        """
        segments = self._segments
        if tokens is not None:
            check_offsets(segments.cu_seqlens, segments.seqused, tokens, tokens, "cu_seqlens")
            shape: tuple[int, ...] = (tokens,)
        else:
            shape = segments.shape or (int(segments.cu_seqlens[-1]),)
        segment, position, real = segments.locate_tokens(torch.Size(shape).numel())
        if segments.tree is not None:
            position += segments.tree[segment, trees.POSITION]
        return (position * real).view(shape)

    def target_indices(self) -> tuple[Tensor, Tensor]:
        """`(sources, targets)`: the logits at `sources[i]` predict the token at `targets[i]`.

        Every token but a document's first is a target. In a tree, a segment's last token is the
        source for the first token of each child. The later tokens of a bidirectional segment are
        no targets, since their sources see them. On a GPU this syncs.
        """
        segments = self._segments
        tokens = int(segments.cu_seqlens[-1])
        targets = segments.find_targets(tokens).nonzero()[:, 0]
        if segments.tree is None:
            return targets - 1, targets
        rows = segments.tree[segments.locate_tokens(tokens)[0][targets]]
        parent_stop = segments.cu_seqlens[rows[:, trees.RUN_PARENT] + 1]
        return torch.where(targets == rows[:, trees.RUN_START], parent_stop, targets) - 1, targets

    def to(self, device: DeviceLike, *, non_blocking: bool = False) -> Layout:
        # A copy to the host must land before anyone reads it.
        non_blocking = non_blocking and self.device.type == "cpu"
        return self._moved(lambda x: x.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Layout:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._moved(Tensor.pin_memory)

    def validate(self, tokens: int | None = None) -> None:
        """Raise `ValueError`, naming the entry, if the offsets are bad or pass `tokens`. Syncs."""
        limit = MAX_TOKENS if tokens is None else tokens
        on_host = self.to("cpu")._segments
        check_offsets(on_host.cu_seqlens, on_host.seqused, limit, limit, "cu_seqlens")

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Layout:
        cu_seqlens, seqused, shape, tree, checked_sizes = self._segments
        with torch.inference_mode(False):
            moved = move(cu_seqlens)
            if moved is cu_seqlens:
                return self
            seqused = None if seqused is None else move(seqused)
            tree = None if tree is None else move(tree)
        return _wrap(Segments(moved, seqused, shape, tree, set(checked_sizes)))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Layout is immutable; build a new one")

    def __reduce__(self) -> tuple[object, ...]:
        if (tree := self._segments.tree) is None:
            return _assemble, tuple(self._segments._replace(checked_sizes=set()))
        given = tree[:-1, trees.PARENT].clone(), tree[:-1, trees.BIDIRECTIONAL].clone()
        return _assemble_tree, (self.lengths, *given)

    def __repr__(self) -> str:
        segments = self._segments
        count = len(segments.cu_seqlens) - 1
        if segments.tree is not None:
            return f"Layout({count} segments in trees, device='{self.device}')"
        if self.device.type != "cpu" or count > 16:
            return f"Layout({count} segments, device='{self.device}')"
        lengths = "" if segments.seqused is None else f", lengths={segments.seqused.tolist()}"
        return f"Layout(cu_seqlens={segments.cu_seqlens.tolist()}{lengths})"


Boundaries: TypeAlias = Layout | Tensor | Sequence[int]


def segments_of(layout: Layout) -> Segments:
    return layout._segments


def known_calls(layout: Layout) -> dict[Hashable, Any]:
    """Where repeats.py keeps the calls that have run on `layout`."""
    return layout._known_calls


def build_layout(
    cu_seqlens: Tensor, seqused: Tensor | None = None, shape: torch.Size | None = None
) -> Layout:
    """From copies of these, unchecked. With `shape`, they must fit a batch of that shape."""
    # Autograd cannot save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        cu_seqlens = cu_seqlens.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        seqused = None if seqused is None else seqused.to(torch.int32, copy=True).contiguous()
    if shape is None:
        return _wrap(Segments(cu_seqlens, seqused, None, None, set()))
    tokens = shape.numel()
    checked_sizes = {(tokens, tokens), (tokens, shape[-1])}
    return _wrap(Segments(cu_seqlens, seqused, tuple(shape), None, checked_sizes))


def with_offsets(layout: Layout, cu_seqlens: Tensor) -> Layout:
    """`layout`, on a copy of its offsets."""
    _, seqused, shape, tree, _ = layout._segments
    return _wrap(Segments(cu_seqlens, seqused, shape, tree, set()))


def _build_tree(lengths: list[int], parents: list[int], bidirectional: list[int]) -> Layout:
    cu_seqlens = Layout.from_lengths(lengths)._segments.cu_seqlens
    table = trees.build_table(lengths, parents, bidirectional)
    return _wrap(Segments(cu_seqlens, None, None, table, set()))


def _wrap(segments: Segments) -> Layout:
    layout = object.__new__(Layout)
    object.__setattr__(layout, "_segments", segments)
    object.__setattr__(layout, "_known_calls", {})
    return layout


# Pickles name the next three, so they stay, with their arguments in order.


class Prefixes(NamedTuple):
    """How version 1 stored `from_groups`."""

    queries: Layout
    keys: Layout
    parents: Tensor
    longest: int


def _assemble(
    cu_seqlens: Tensor,
    seqused: Tensor | None,
    shape: tuple[int, ...] | None,
    prefixes: Prefixes | None,
    checked_sizes: set[tuple[int, int]],
) -> Layout:
    """Version 1."""
    if prefixes is not None:
        parents = prefixes.parents
        return _assemble_tree(cu_seqlens.diff(), parents, torch.zeros_like(parents))
    return _wrap(Segments(cu_seqlens, seqused, shape, None, checked_sizes))


def _assemble_tree(lengths: Tensor, parents: Tensor, bidirectional: Tensor) -> Layout:
    """Version 2, for trees. The table is not stored, so that its columns are free to change."""
    if lengths.is_meta:  # only the number of segments is known
        return Layout.from_tree([0] * len(lengths), [-1] * len(lengths)).to("meta")
    return Layout.from_tree(lengths, parents, bidirectional=bidirectional)


# FSDP flattens and rebuilds each layer's arguments, which must not cost a check of the offsets.
_flattened: WeakValueDictionary[int, Layout] = WeakValueDictionary()


def _flatten(layout: Layout) -> list[Any]:
    cu_seqlens, seqused, shape, tree, _ = layout._segments
    if not torch.compiler.is_compiling():
        _flattened[id(cu_seqlens)] = layout
    return [cu_seqlens, seqused, shape, tree]


def _unflatten(cu_seqlens: Any, seqused: Any, shape: Any, tree: Any) -> Layout:
    origin = None if torch.compiler.is_compiling() else _flattened.get(id(cu_seqlens))
    if (
        origin is None
        or origin._segments.seqused is not seqused
        or origin._segments.tree is not tree
    ):
        return _wrap(Segments(cu_seqlens, seqused, shape, tree, set()))
    layout = _wrap(Segments(cu_seqlens, seqused, shape, tree, origin._segments.checked_sizes))
    object.__setattr__(layout, "_known_calls", origin._known_calls)
    return layout


register_pytree(Layout, _flatten, _unflatten)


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


def _per_segment(values: Tensor, name: str, segments: int | None = None) -> list[int]:
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(values.shape)}")
    if segments is not None and len(values) != segments:
        raise ValueError(
            f"{name} must have as many entries as lengths, {segments}, got {len(values)}"
        )
    return values.long().tolist()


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


def _offsets_of(starts: Tensor, segments: int | None) -> Tensor:
    """The indices where `starts` is true, then its length; padded to `segments` with empty ones."""
    if segments is None:
        return F.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts))
    require(
        starts.sum()[None] <= segments, f"the ids hold more than max_documents={segments} documents"
    )
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, segments + 2, device=starts.device))
