"""torch's signature, plus `cu_seqlens`."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from packattn import api
from packattn.arguments import check_rank
from packattn.layout import Boundaries


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    cu_seqlens: Boundaries | None = None,
) -> Tensor:
    """torch's function of this name. With `cu_seqlens`, tokens attend within their documents only.

    The inputs are then `[batch, heads, length, head_dim]`, and are read in place. Offsets index the
    flattened `batch * length`, and no document may cross the end of a row.
    """
    options: dict[str, Any] = {
        "attn_mask": attn_mask,
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": enable_gqa,
    }
    if cu_seqlens is None:
        return F.scaled_dot_product_attention(query, key, value, **options)
    return within_documents(query, key, value, **options, cu_seqlens=cu_seqlens, backend="auto")


def within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    cu_seqlens: Boundaries,
    backend: str,
) -> Tensor:
    """Takes torch's arguments in torch's order, because `packed` passes a model's call on."""
    if attn_mask is not None:
        raise ValueError(
            "attn_mask cannot be combined with packed documents. Pass None, with is_causal=True "
            "for a causal mask, and mark any padding in the Layout"
        )
    check_rank({"query": query, "key": key, "value": value}, 4, "[batch, heads, length, head_dim]")
    batch, heads, length, _ = query.shape
    for name, x in ("key", key), ("value", value):
        if x.shape[2] != length or x.shape[0] not in (1, batch):
            raise ValueError(
                f"{name} must have the batch and length of query, {batch} and {length}, got shape "
                f"{list(x.shape)}. For cached or other keys, give packattn.attention cu_seqlens_k"
            )
        if not enable_gqa and x.shape[1] not in (1, heads):
            raise ValueError(
                f"{name} must have the {heads} heads of query unless enable_gqa=True, "
                f"got {x.shape[1]}"
            )
    kv_heads = max(key.shape[1], value.shape[1])
    k, v = (_broadcast(x, batch, kv_heads).transpose(1, 2) for x in (key, value))
    out, _ = api.run(
        query.transpose(1, 2), k, v, cu_seqlens,
        causal=is_causal, scale=scale, dropout_p=dropout_p, backend=backend,
    )  # fmt: skip
    return out.transpose(1, 2)


def _broadcast(x: Tensor, batch: int, heads: int) -> Tensor:
    if x.shape[0] == batch and x.shape[1] == heads:
        return x
    return x.expand(batch, heads if x.shape[1] == 1 else -1, -1, -1)
