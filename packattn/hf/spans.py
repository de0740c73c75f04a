"""Bidirectional spans in a causal model, such as Gemma's images and PaliGemma's prefix.

A document becomes a chain of segments, in which each span is a bidirectional one:

    tokens     t t i i i t | t t
    block ids  . . 0 0 0 . | . .
    segments   0 0 1 1 1 2 | 3 3      parents -1, 0, 1, -1
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.hf.batch import BatchDocuments
from packattn.layout import Layout, segments_of


class NoTree(Exception):
    """The spans cannot be expressed as segments. The message says why."""


def as_trees(documents: BatchDocuments, block_ids: Tensor, longest: int | None) -> BatchDocuments:
    """It syncs.

    Args:
        documents: Of the batch.
        block_ids: `[rows, length]`. Tokens with the same id see each other, unless it is negative.
        longest: The most tokens that a span may have.
    """
    if documents.is_tree or documents.is_split:
        raise NoTree("its bidirectional spans cannot lie in shared prefixes, or in a split pack")
    device, layout = documents.whole_layout.device, documents.whole_layout.to("cpu")
    tokens = torch.arange(block_ids.numel(), device="cpu")
    if documents.real_indices is not None:
        tokens = documents.real_indices.cpu()
    document, _, real = segments_of(layout).locate_tokens(len(tokens))
    tokens = tokens[real]
    keys = torch.stack([document[real], block_ids.cpu().flatten()[tokens].clamp(min=-1)], dim=1)
    if not len(keys):
        return documents

    segments, lengths = keys.unique_consecutive(dim=0, return_counts=True)
    is_span = segments[:, 1] >= 0
    if len(segments[is_span].unique(dim=0)) < is_span.sum():
        raise NoTree("a document has a bidirectional span that other tokens interrupt")
    if longest is not None and (lengths[is_span] > longest).any():
        raise NoTree(f"a bidirectional span is longer than its sliding window of {longest} tokens")
    continues = F.pad(segments[1:, 0] == segments[:-1, 0], (1, 0))
    parents = torch.where(continues, torch.arange(len(segments), device="cpu") - 1, -1)
    trees = Layout.from_tree(lengths, parents, bidirectional=is_span).to(device)
    has_padding = len(tokens) < block_ids.numel()
    return documents._replace(layout=trees, real_indices=tokens.to(device) if has_padding else None)
