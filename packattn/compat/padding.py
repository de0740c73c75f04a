"""The two functions of `flash_attn.bert_padding`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens of `[batch, length, ...]` that either mask marks. On a GPU this syncs.

    Returns those tokens, their indices in `batch * length`, `cu_seqlens`, the longest row, and each
    row's count in `attention_mask` alone.
    """
    used = _as_mask(attention_mask, "attention_mask", hidden_states)
    kept = (
        used if unused_mask is None else used | _as_mask(unused_mask, "unused_mask", hidden_states)
    )
    indices = kept.flatten().nonzero()[:, 0]
    lengths = F.pad(kept.sum(1), (1, 0))
    return (
        hidden_states.flatten(0, 1).index_select(0, indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros in the padding."""
    rows = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return torch.unflatten(rows.index_copy(0, indices.long(), hidden_states), 0, (batch, seqlen))


def _as_mask(mask: Tensor, name: str, hidden_states: Tensor) -> Tensor:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must be [batch, length], {list(hidden_states.shape[:2])}, "
            f"got shape {list(mask.shape)}"
        )
    if mask.dtype != torch.bool and bool(((mask != 0) & (mask != 1)).any()):
        raise ValueError(
            f"{name} must hold only 0 and 1. For segment ids, use Layout.from_segment_ids"
        )
    return mask.bool()
