"""The attention functions of flash-attn 2. `max_seqlen` is accepted and never read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packattn import api
from packattn.arguments import check_rank
from packattn.compat.conventions import key_boundaries, lse_of, refuse_inference_only, window_of
from packattn.layout import Boundaries


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Boundaries,
    cu_seqlens_k: Boundaries,
    max_seqlen_q: object,
    max_seqlen_k: object,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """On `[tokens, heads, head_dim]`. `return_attn_probs` adds the `[heads, tokens]` LSE."""
    refuse_inference_only(block_table=block_table)
    _check_probabilities(return_attn_probs, dropout_p)
    check_rank({"q": q, "k": k, "v": v}, 3, "[tokens, heads, head_dim]")
    out, lse = api.run(
        q, k, v, cu_seqlens_q, cu_seqlens_k=key_boundaries(cu_seqlens_q, cu_seqlens_k),
        causal=causal, scale=softmax_scale, window=window_of(window_size), softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, deterministic=deterministic,
    )  # fmt: skip
    return (out, lse_of(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Boundaries,
    max_seqlen: object,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """On `[tokens, 3, heads, head_dim]`."""
    q, k, v = _parts(qkv, "qkv", 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p=dropout_p,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Boundaries,
    cu_seqlens_k: Boundaries,
    max_seqlen_q: object,
    max_seqlen_k: object,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `kv` as `[tokens, 2, kv_heads, head_dim]`."""
    k, v = _parts(kv, "kv", 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=dropout_p,
        softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """On `[batch, length, heads, head_dim]`. Its LSE is `[batch, heads, length]`."""
    _check_probabilities(return_attn_probs, dropout_p)
    check_rank({"q": q, "k": k, "v": v}, 4, "[batch, length, heads, head_dim]")
    batch, length, heads, _ = q.shape
    if k.shape[0] != batch:
        raise ValueError(f"k must have the batch size of q, {batch}, got {k.shape[0]}")
    rows = torch.ops.packattn.row_indices(k.detach())
    out, lse = api.run(
        q, k, v, rows * length, cu_seqlens_k=None if k.shape[1] == length else rows * k.shape[1],
        causal=causal, scale=softmax_scale, window=window_of(window_size), softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=dropout_p, deterministic=deterministic,
    )  # fmt: skip
    if not return_attn_probs:
        return out
    return (
        out,
        lse_of(lse).view(heads, batch, length).transpose(0, 1).contiguous(),
        out.new_empty(0),
    )


def _parts(x: Tensor, name: str, count: int) -> tuple[Tensor, ...]:
    axes = f"[tokens, {count}, heads, head_dim]"
    check_rank({name: x}, 4, axes)
    if x.shape[1] != count:
        raise ValueError(f"{name} must be {axes}, got shape {list(x.shape)}")
    return x.unbind(1)


def _check_probabilities(return_attn_probs: bool, dropout_p: float) -> None:
    """Without dropout, flash-attn's third result is empty too."""
    if return_attn_probs and dropout_p:
        raise ValueError(
            "return_attn_probs with dropout_p asks for the dropout mask, which packattn never "
            "stores. For the LSE alone, call packattn.attention with return_lse=True"
        )
