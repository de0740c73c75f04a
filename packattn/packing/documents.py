"""Pooling: reduces a value for each token to a value for each document."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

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
    """
    check_choice(how, "how", ("sum", "mean", "first", "last"))
    if isinstance(seq_idx, Layout):
        layout = seq_idx.to(values.device)
        layout.position_ids(len(values))  # checks that it fits
        if segments_of(layout).prefixes is not None and values.ndim == 1:
            shifted.check(values, layout)
        segment, _, real = segments_of(layout).locate_tokens(len(values))
        seq_idx = torch.where(real, segment, -1)
        documents = len(layout.lengths) if documents is None else documents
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

    def per_document(x: Tensor) -> Tensor:
        return x[:documents].view(documents, *[1] * (values.ndim - 1))

    counts = per_document(
        index.new_zeros(documents + 1).index_add(0, index, torch.ones_like(index))
    )
    if how in ("first", "last") and len(index):
        tokens = torch.arange(len(index), device=index.device)
        chosen = index.new_zeros(documents + 1).scatter_reduce(
            0, index, tokens, "amin" if how == "first" else "amax", include_self=False
        )
        return values[chosen[:documents]].masked_fill(counts == 0, 0)
    floating = values.is_floating_point()
    wide = values.to(torch.promote_types(values.dtype, torch.float32 if floating else torch.int64))
    sums = wide.new_zeros(documents + 1, *values.shape[1:]).index_add(0, index, wide)[:documents]
    result = sums / counts.clamp(min=1) if how == "mean" else sums
    return result.to(values.dtype) if floating else result
