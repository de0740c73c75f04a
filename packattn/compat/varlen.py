"""`torch.nn.attention.varlen.varlen_attn`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from packattn import api
from packattn.arguments import check_rank
from packattn.compat.conventions import key_boundaries, lse_of, refuse_inference_only, window_of
from packattn.layout import Boundaries


class AuxRequest(NamedTuple):
    """Which further results to return. torch's class of this name works as well."""

    lse: bool = False


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Boundaries,
    cu_seq_k: Boundaries | None,
    max_q: object,
    max_k: object,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """On `[tokens, heads, head_dim]`. `window_size=(-1, 0)` is causal. The maxima are not read."""
    splits = None if num_splits == 1 else num_splits  # keys are never split, so 1 is honoured
    refuse_inference_only(seqused_k=seqused_k, block_table=block_table, num_splits=splits)
    check_rank({"query": query, "key": key, "value": value}, 3, "[tokens, heads, head_dim]")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(
            f"key must have the {query.shape[1]} heads of query unless enable_gqa=True, "
            f"got {key.shape[1]}"
        )
    out, lse = api.run(
        query, key, value, cu_seq_q, cu_seqlens_k=key_boundaries(cu_seq_q, cu_seq_k),
        causal=False, scale=scale, window=window_of(window_size),
    )  # fmt: skip
    return (out, lse_of(lse)) if return_aux is not None and return_aux.lse else out
