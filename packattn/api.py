"""`attention` and its dense reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packattn import ops, prefixes
from packattn.arguments import build_call, check_rank
from packattn.backends import BACKENDS
from packattn.backends.protocol import Call
from packattn.layout import Boundaries, Layout
from packattn.reference import dense_attention

BACKEND_NAMES = ("auto", *BACKENDS, "reference")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Boundaries,
    *,
    cu_seqlens_k: Boundaries | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = True,
    backend: str = "auto",
) -> Any:
    """Attention within each document of a pack, and never between documents.

    Args:
        q: `[tokens, heads, dim]`, with any strides.
        k: `[tokens, kv_heads, dim]`. Each key head serves `heads // kv_heads` query heads in a row.
        v: `[tokens, kv_heads, v_dim]`.
        cu_seqlens: A `Layout`, or the offsets `[0, end of document 0, end of document 1, ...]` as
            a list or an integer tensor. Tokens past the last offset are padding.
        cu_seqlens_k: The keys' boundaries, if they differ from the queries'. A document's last
            query then stands at its last key.
        causal: Whether keys after the query are hidden. This holds whatever `window` says.
        scale: Multiplies the products. The default is `dim ** -0.5`.
        window: `(left, right)`: how many keys a query sees on each side of itself; -1 is all.
        softcap: Turns each score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[documents, heads]`. Subtracts `slope * distance` from scores.
        sinks: `[heads]`. One more score in each softmax, with no value. It gets a gradient.
        dropout_p: The share of weights to drop, drawn from torch's generator. Pass 0 to evaluate.
        return_lse: Also return the log of each softmax's denominator, as float32
            `[heads, tokens]`. Gradients flow through it.
        deterministic: False allows a faster backward whose rounding varies from run to run.
        backend: "auto", "cuda", "triton", "torch" or "reference". Only "auto" falls back.

    Returns:
        `[tokens, heads, v_dim]`, or that and the LSE. Padding, and a query that sees no key, get
        an output of 0 and an LSE of minus infinity.
    """
    check_rank({"q": q, "k": k, "v": v}, 3, "[tokens, heads, dim]")
    out, lse = run(
        q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, window, softcap, alibi_slopes, sinks,
        dropout_p, deterministic, backend,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Boundaries,
    *,
    cu_seqlens_k: Boundaries | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """`attention` on a dense mask, in plain torch, to check results against.

    It computes in float32, or in float64 if given that. Its memory is quadratic in tokens.
    """
    return attention(
        q, k, v, cu_seqlens, cu_seqlens_k=cu_seqlens_k, causal=causal, scale=scale, window=window,
        softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, dropout_p=dropout_p,
        return_lse=return_lse, backend="reference",
    )  # fmt: skip


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Boundaries,
    cu_seqlens_k: Boundaries | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. This is `attention` for the package's own adapters.

    It also takes `[rows, length, heads, dim]`, in place. Offsets then index `rows * length`.
    """
    check_backend(backend)
    call = build_call(
        q, k, v, cu_seqlens, cu_seqlens_k, causal, scale, window, softcap, alibi_slopes, sinks,
        dropout_p, deterministic,
    )  # fmt: skip
    if isinstance(cu_seqlens, Layout) and (shared := cu_seqlens._prefixes) is not None:
        call = prefixes.own_call(call, shared)
        if backend == "reference":
            return dense(call, shared.parents.to(q.device))
        return prefixes.attend(call, shared, backend)
    return dense(call) if backend == "reference" else ops.attend(call, backend)


def check_backend(backend: str) -> None:
    if backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {BACKEND_NAMES}, got {backend!r}")


def dense(
    call: Call, parents: Tensor | None = None, precise: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    q, k, v = (x.flatten(0, -3) for x in (call.q, call.k, call.v))
    q_slots = call.q_offsets, call.q_used
    kv_slots = q_slots if call.kv_offsets is None else (call.kv_offsets, call.kv_used)
    with torch.autocast(q.device.type, enabled=False):
        out, lse = dense_attention(
            q, k, v, *q_slots, *kv_slots, scale=call.scale,
            window=(call.window_left, call.window_right), softcap=call.softcap,
            alibi_slopes=call.alibi_slopes, sinks=call.sinks, dropout_p=call.dropout_p,
            parents=parents, precise=precise,
        )  # fmt: skip
    return out.view(*call.q.shape[:-1], v.shape[-1]), lse
