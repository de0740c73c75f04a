"""Finds the documents in the arguments of a model call.

A layout or `cu_seq_lens_q` is taken as it is, with no host sync. Otherwise a document starts
wherever `position_ids`, `seq_idx` or the segment ids in `attention_mask` say that one does.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from packattn import tree
from packattn.hf.refusals import refuse
from packattn.layout import Layout, build_layout, segments_of
from packattn.offsets import check_offsets, require
from packattn.parallel import SplitLayout

TokenPath: TypeAlias = NDArray[Any]  # a document's tokens, as indices into the flattened batch

# How transformers' collators give the boundaries to kernels.
VARLEN_KEYWORDS = "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class ModelArguments(dict[str, Any]):
    """The arguments of a model call by name, however they were passed."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._declared = parameter_names(model.__class__)
        self._names = self._declared[: len(args)]
        self._args, self._kwargs = args, kwargs
        super().__init__(zip(self._names, args, strict=False), **kwargs)

    @property
    def extra_keywords(self) -> set[str]:
        """Those that `forward` does not name, and passes on to its layers."""
        return self._kwargs.keys() - self._declared

    @property
    def tokens(self) -> Tensor | None:
        ids: Tensor | None = self.get("input_ids")
        return self.get("inputs_embeds") if ids is None else ids

    def replace(
        self, changes: dict[str, Any], *, without: Collection[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`(args, kwargs)` as they were passed, but with `changes` and less some keywords."""
        args = [changes.get(name, self[name]) for name in self._names]
        kwargs = self._kwargs | {name: x for name, x in changes.items() if name not in self._names}
        kwargs = {name: x for name, x in kwargs.items() if name not in without}
        return (*args, *self._args[len(args) :]), kwargs


@functools.cache
def parameter_names(model_class: Any) -> tuple[str, ...]:
    """Of `forward`, in order. One that takes `*args` is assumed to pass them to its base class."""
    parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        bases = [base for base in model_class.__bases__ if issubclass(base, PreTrainedModel)]
        return parameter_names(bases[0]) if bases else ()
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return tuple(parameter.name for parameter in parameters if parameter.kind in named)


@functools.cache
def accepts(model_class: Any, name: str) -> bool:
    """Whether `forward` can be given this keyword."""
    parameters = inspect.signature(model_class.forward).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def shape_of(model: Any, arguments: ModelArguments) -> tuple[int, int]:
    """`(rows, length)`, for a call that has tokens."""
    tokens = arguments.tokens
    assert tokens is not None
    if tokens.ndim != (3 if arguments.get("input_ids") is None else 2):
        raise refuse(model, "its input must be input_ids of [rows, length], or their embeddings")
    return tokens.shape[0], tokens.shape[1]


class BatchDocuments(NamedTuple):
    """Where the documents of a `[rows, length]` batch lie."""

    layout: Layout | SplitLayout
    packed: bool  # a row may hold several documents
    padded: bool = False
    # Set if padding lies inside a document. The layout then covers only these of the flat tokens.
    real_indices: Tensor | None = None

    @property
    def whole_layout(self) -> Layout:
        """Over all ranks, if the pack is split."""
        return self.layout.layout if isinstance(self.layout, SplitLayout) else self.layout

    @property
    def is_tree(self) -> bool:
        return segments_of(self.whole_layout).tree is not None

    @property
    def is_split(self) -> bool:
        return isinstance(self.layout, SplitLayout) and len(self.layout.sizes) > 1

    def whole_length(self, length: int) -> int:
        """Of a row, over all ranks."""
        return sum(self.layout.sizes) if isinstance(self.layout, SplitLayout) else length

    def several_in_a_row(self, rows: int, length: int) -> bool:
        """Whether some row is not just one document and its padding. It syncs, unlike `packed`."""
        if self.is_split or self.is_tree:
            return True
        return bool((self._starts(rows, length).sum(1) > 1).any())

    def number(self, rows: int, length: int) -> int:
        """How many documents there are. It syncs."""
        return int(self._starts(rows, length).sum())

    def has_bidirectional_segments(self) -> bool:
        """For a tree, it syncs."""
        table = segments_of(self.whole_layout).tree
        return table is not None and bool(table[:, tree.BIDIRECTIONAL].any())

    def paths(self) -> list[TokenPath]:
        """The documents that have tokens. In a tree, each path to a leaf is one. It syncs."""
        layout = self.whole_layout.to("cpu")
        cu_seqlens, table = segments_of(layout).cu_seqlens, segments_of(layout).tree
        spans = zip(cu_seqlens.tolist(), layout.lengths.tolist(), strict=False)
        paths = [np.arange(start, start + length) for start, length in spans]
        if table is not None:
            for segment, parent in enumerate(table[:-1, tree.PARENT].tolist()):
                if parent >= 0:
                    paths[segment] = np.concatenate([paths[parent], paths[segment]])
            paths = list(itertools.compress(paths, tree.is_leaf(table).tolist()))
        if self.real_indices is not None:
            real = self.real_indices.cpu().numpy()
            paths = [real[path] for path in paths]
        return [path for path in paths if len(path)]

    def _starts(self, rows: int, length: int) -> Tensor:
        return self.real_tokens(rows, length) & (self.position_ids(rows, length) == 0)

    def position_ids(self, rows: int, length: int) -> Tensor:
        return self._spread(self.whole_layout.position_ids, rows, length)

    def real_tokens(self, rows: int, length: int) -> Tensor:
        segments = segments_of(self.whole_layout)
        return self._spread(lambda tokens: segments.locate_tokens(tokens)[2], rows, length)

    def _spread(self, values_of: Callable[[int], Tensor], rows: int, length: int) -> Tensor:
        """From a value for each of the layout's tokens to `[rows, length]`."""
        if isinstance(self.layout, SplitLayout):
            return self.layout.shard(values_of(sum(self.layout.sizes)))[None]
        if self.real_indices is None:
            return values_of(rows * length).view(rows, length)
        real = values_of(len(self.real_indices))
        return real.new_zeros(rows * length).index_copy(0, self.real_indices, real).view(rows, -1)


def find_documents(
    arguments: Mapping[str, Any], shape: tuple[int, int], device: torch.device
) -> BatchDocuments:
    rows, length = shape
    mask = _per_token(arguments.get("attention_mask"), "attention_mask", shape, device)
    seq_idx = _per_token(arguments.get("seq_idx"), "seq_idx", shape, device)
    if (layout := arguments.get("layout")) is not None:
        _check_layout(layout, mask, shape)
        return BatchDocuments(layout.to(device), packed=True)
    if arguments.get("cu_seq_lens_q") is not None:
        layout = _from_cu_seqlens(arguments, seq_idx, shape, device)
        if mask is None:
            return BatchDocuments(layout, packed=True)
        segments, _, real = segments_of(layout).locate_tokens(rows * length)
        seq_idx = torch.where(real, segments, -1).view(shape)
        return _from_tokens(mask, seq_idx, None)._replace(packed=True)
    if arguments.get("cu_seq_lens_k") is not None:
        raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q")

    positions = _per_token(text_positions(arguments), "position_ids", shape, device)
    if mask is None and seq_idx is None and positions is None:
        return whole_rows(shape, device)
    if mask is None:
        mask = torch.ones(shape, dtype=torch.bool, device=device)
    return _from_tokens(mask, seq_idx, positions)


def whole_rows(shape: tuple[int, int], device: torch.device) -> BatchDocuments:
    """Each row is one document, with no padding."""
    rows, length = shape
    offsets = torch.arange(rows + 1, device=device) * length
    return BatchDocuments(build_layout(offsets), packed=False)


def gives_boundaries(arguments: Mapping[str, Any]) -> bool:
    """Whether there is an argument that has no other use."""
    return any(arguments.get(name) is not None for name in ("layout", "cu_seq_lens_q", "seq_idx"))


def shows_several_documents(arguments: Mapping[str, Any], length: int) -> bool:
    """Whether the mask and positions do, in a row of `length` new tokens."""
    positions, mask = text_positions(arguments), arguments.get("attention_mask")
    mask = None if mask is None else mask[:, -length:]  # the rest is a cache's
    if (given := positions if mask is None else mask) is None:
        return False
    new_tokens = {"position_ids": positions, "attention_mask": mask}
    return find_documents(new_tokens, (len(given), length), given.device).packed


def is_packed(arguments: ModelArguments) -> bool:
    if gives_boundaries(arguments):
        return True
    if (tokens := arguments.tokens) is None or is_prepared_mask(arguments.get("attention_mask")):
        return False
    return shows_several_documents(arguments, tokens.shape[1])


def is_prepared_mask(mask: Any) -> bool:
    """Whether this is a mask for the layers, such as a 4D tensor, and not a flag for each token."""
    return mask is not None and getattr(mask, "ndim", 4) != 2


def text_positions(arguments: Mapping[str, Any]) -> Tensor | None:
    positions: Tensor | None = arguments.get("position_ids")
    if positions is None or positions.ndim < 3:
        return positions
    if len(positions) == 4:  # transformers' convention: text, then time, height and width
        return positions[0]
    raise ValueError(
        f"position_ids of shape {list(positions.shape)} have several axes, which do not show "
        "where documents start. Pass cu_seq_lens_q or layout as well"
    )


def _per_token(
    values: Tensor | None, name: str, shape: tuple[int, int], device: torch.device
) -> Tensor | None:
    if values is None:
        return None
    rows, length = shape
    if list(values.shape) not in ([rows, length], [1, length], [length]):
        raise ValueError(f"{name} must be [{rows}, {length}], got {list(values.shape)}")
    return values.to(device).expand(shape)


def _check_layout(layout: Any, mask: Tensor | None, shape: tuple[int, int]) -> None:
    rows, length = shape
    if isinstance(layout, SplitLayout):
        if shape != (1, layout.sizes[layout.rank]):
            raise ValueError(
                f"this rank's part of the pack is [1, {layout.sizes[layout.rank]}], but the model "
                f"was given [{rows}, {length}]"
            )
    elif not isinstance(layout, Layout):
        raise TypeError(f"layout must be a packattn.Layout, got {type(layout).__name__}")
    elif (own := segments_of(layout).shape) and own not in (shape, (rows * length,)):
        raise ValueError(f"the layout is for {list(own)}, not [{rows}, {length}]")
    if mask is not None:
        require(
            (mask == 1).flatten(),
            "with a layout, attention_mask must be all ones; put the padding in the layout",
        )


def _from_cu_seqlens(
    arguments: Mapping[str, Any],
    seq_idx: Tensor | None,
    shape: tuple[int, int],
    device: torch.device,
) -> Layout:
    rows, length = shape
    tokens = rows * length
    given_q, given_k = arguments["cu_seq_lens_q"], arguments.get("cu_seq_lens_k")
    cu_seqlens = segments_of(Layout.from_cu_seqlens(given_q)).cu_seqlens
    check_offsets(cu_seqlens, None, tokens, length, "cu_seq_lens_q")
    require(
        cu_seqlens[-1:] == tokens,
        f"cu_seq_lens_q must end at the batch's {rows} x {length} tokens, padding included",
    )
    if given_k is not None and given_k is not given_q:
        given_k = torch.as_tensor(given_k, device=cu_seqlens.device)
        same = given_k == cu_seqlens if given_k.shape == cu_seqlens.shape else torch.tensor([False])
        require(same, "cu_seq_lens_k must equal cu_seq_lens_q")
    cu_seqlens, seqused = cu_seqlens.to(device), None
    if seq_idx is not None and tokens:  # a segment whose seq_idx is -1 is padding
        first_tokens = cu_seqlens[:-1].clamp(max=tokens - 1)
        seqused = cu_seqlens.diff() * (seq_idx.flatten()[first_tokens] >= 0)
    return build_layout(cu_seqlens, seqused, torch.Size(shape))


def _from_tokens(mask: Tensor, seq_idx: Tensor | None, positions: Tensor | None) -> BatchDocuments:
    """Each real token is compared with the real token before it, across any padding between."""
    require((mask >= 0).flatten(), "attention_mask must not be negative; 0 marks padding")
    real = mask != 0 if seq_idx is None else (mask != 0) & (seq_idx >= 0)
    index = torch.arange(mask.shape[1], device=mask.device)
    previous = F.pad(torch.where(real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    has_previous, before = real & (previous >= 0), previous.clamp(min=0)

    restarts = mask != mask.gather(1, before)
    if seq_idx is not None:
        restarts |= seq_idx != seq_idx.gather(1, before)
    if positions is not None:
        step = positions - positions.gather(1, before)
        restarts |= (step != 1) & (step != index - previous)  # padding may or may not be counted
    continues = has_previous & ~restarts
    flags = [has_previous & restarts, ~real, continues & (index - previous > 1)]
    packed, padded, padded_inside = torch.stack([flag.any() for flag in flags]).tolist()

    ids = (real & ~continues).flatten().cumsum(0).view(real.shape) * real
    if not padded_inside:
        return BatchDocuments(Layout.from_segment_ids(ids), packed, padded)
    real_indices = real.flatten().nonzero()[:, 0]
    layout = Layout.from_segment_ids(ids.flatten()[real_indices])
    return BatchDocuments(layout, packed, padded, real_indices)
