"""Pooling: reduces a value for each token to a value for each document."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from packattn import tree as trees
from packattn.layout import Layout, segments_of
from packattn.offsets import require
from packattn.packing import shifted
from packattn.packing.pieces import check_choice


def pool(
    values: Tensor,
    seq_idx: Tensor | Layout,
    how: Literal["sum", "mean", "first", "last"],
    *,
    documents: int | None = None,
    along_paths: bool = False,
) -> Tensor:
    """One value for each document, as `[documents, ...]`. An empty document gets 0.

    Nothing in padding or in another document, NaN included, reaches a document's value.

    Args:
        values: `[rows, length, ...]` or `[tokens, ...]`, to match `seq_idx`.
        seq_idx: Each token's document, and -1 in padding, as `Collator` gives it. With a `Layout`,
            `values` is `[tokens, ...]` and the result has an entry for each segment. A shared
            prefix is one, and each of its responses another.
        how: Sums and means add in at least float32, and are returned in the dtype of `values`.
        documents: The size of the result. The default is to end with the last document that has a
            token, which on a GPU takes a sync.
        along_paths: Each segment of a tree is pooled with its ancestors. A leaf's entry is then
            that of its whole document. It needs a `Layout`.
    """
    check_choice(how, "how", ("sum", "mean", "first", "last"))
    tree = None
    if isinstance(seq_idx, Layout):
        layout = seq_idx.to(values.device)
        layout.position_ids(len(values))  # checks that it fits
        tree = segments_of(layout).tree
        if tree is not None and values.ndim == 1:
            shifted.check(values, layout)
        segment, _, real = segments_of(layout).locate_tokens(len(values))
        seq_idx = torch.where(real, segment, -1)
        documents = len(layout.lengths) if documents is None else documents
    elif along_paths:
        raise ValueError("along_paths=True needs a Layout, since seq_idx does not show ancestors")
    if values.shape[: seq_idx.ndim] != seq_idx.shape or seq_idx.is_floating_point():
        raise ValueError(
            f"seq_idx must be integers with the leading shape of values, {list(values.shape)}; "
            f"got {seq_idx.dtype} of shape {list(seq_idx.shape)}"
        )
    values = values.flatten(0, seq_idx.ndim - 1)
    index = seq_idx.flatten().to(values.device, torch.int64)
    if documents is None:
        documents = int(index.max()) + 1 if len(index) else 0
    elif not torch.compiler.is_compiling():
        require(index < documents, f"seq_idx must be below documents={documents}")
    index = torch.where(index < 0, documents, index)  # padding collects in one spare entry

    def per_document(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        x = x[:documents]
        if tree is None or not along_paths:
            return x
        # `documents` may exceed the segments, or leave out empty ones at the end.
        known = min(documents, len(tree) - 1)
        table = torch.cat([tree[:known], tree[-1:]])
        return torch.cat([trees.scan_paths(table, x[:known], combine), x[known:]])

    counts = per_document(
        index.new_zeros(documents + 1).index_add(0, index, torch.ones_like(index))
    ).view(documents, *[1] * (values.ndim - 1))
    if how in ("first", "last") and len(index):
        tokens = torch.arange(len(index), device=index.device)
        rank = tokens if how == "last" else len(index) - 1 - tokens
        best = index.new_zeros(documents + 1).scatter_reduce(0, index, rank, "amax")
        return values[rank[per_document(best, torch.maximum)]].masked_fill(counts == 0, 0)
    floating = values.is_floating_point()
    wide = values.to(torch.promote_types(values.dtype, torch.float32 if floating else torch.int64))
    sums = per_document(wide.new_zeros(documents + 1, *values.shape[1:]).index_add(0, index, wide))
    result = sums / counts.clamp(min=1) if how == "mean" else sums
    return result.to(values.dtype) if floating else result
