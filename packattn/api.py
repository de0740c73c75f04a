"""`attention` and its dense reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict, overload

import torch
from torch import Tensor

from packattn import ops, repeats
from packattn.arguments import apply_autocast, build_call, check_rank
from packattn.backends import BACKENDS
from packattn.backends.call import Call, SupportedOptions
from packattn.layout import Boundaries, Layout
from packattn.reference import dense_attention

if TYPE_CHECKING:
    from typing_extensions import Unpack

BACKEND_NAMES = ("auto", *BACKENDS, "reference")

_REFERENCE_SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right", "softcap",
    "alibi_slopes", "sinks", "dropout_p", "dropout_seed", "deterministic", "tree",
)  # fmt: skip


class ReferenceKeywords(TypedDict, total=False):
    """For type checkers: the keywords of `reference_attention`, apart from `return_lse`."""

    cu_seqlens_k: Boundaries | None
    causal: bool
    scale: float | None
    window: Sequence[int] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float


class AttentionKeywords(ReferenceKeywords, total=False):
    """Likewise, for `attention`."""

    deterministic: bool
    backend: str


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: Literal[False] = False, **keywords: Unpack[AttentionKeywords],
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: Literal[True], **keywords: Unpack[AttentionKeywords],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: bool, **keywords: Unpack[AttentionKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each document of a pack, and never between documents.

    Args:
        q: `[tokens, heads, head_dim]`, with any strides.
        k: `[tokens, kv_heads, head_dim]`. With GQA, each KV head serves `heads // kv_heads`
            consecutive query heads.
        v: `[tokens, kv_heads, head_dim_v]`.
        cu_seqlens: A `Layout`, or the offsets `[0, end of document 0, end of document 1, ...]` as
            a list or an integer tensor. Tokens past the last offset are padding.
        cu_seqlens_k: The keys' boundaries, if they differ from the queries'. Masks then align
            bottom-right: a document's last query has the position of its last key.
        causal: Masks the keys after each query, whatever `window` says. A tree's bidirectional
            segments are exempt.
        scale: The softmax scale, which multiplies QK^T. The default is `head_dim ** -0.5`.
        window: `(left, right)`: how many keys a query sees on each side of itself; -1 is all.
        softcap: Turns each score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[documents, heads]`. Subtracts `slope * distance` from scores.
        sinks: `[heads]`. Attention sinks: a learned logit in each softmax, with no value.
        dropout_p: Dropout on the probabilities, from torch's generator. Pass 0 to evaluate.
        return_lse: Also return each row's log-sum-exp, as float32 `[heads, tokens]`.
            Gradients flow through it.
        deterministic: False allows a faster backward whose rounding varies from run to run.
        backend: "auto", "cuda", "triton", "torch" or "reference". Only "auto" falls back.

    Returns:
        `[tokens, heads, head_dim_v]`, or that and the LSE. Padding, and a query that sees no key,
        get an output of 0 and an LSE of minus infinity.
    """
    if not (type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 3):
        check_rank({"q": q, "k": k, "v": v}, 3, "[tokens, heads, head_dim]")
    out, lse = run(
        q, k, v, cu_seqlens, cu_seqlens_k=cu_seqlens_k, causal=causal, scale=scale, window=window,
        softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, dropout_p=dropout_p,
        deterministic=deterministic, backend=backend,
    )  # fmt: skip
    return (out, lse) if return_lse else out


@overload
def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: Literal[False] = False, **keywords: Unpack[ReferenceKeywords],
) -> Tensor: ...  # fmt: skip
@overload
def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: Literal[True], **keywords: Unpack[ReferenceKeywords],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, *,
    return_lse: bool, **keywords: Unpack[ReferenceKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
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
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on a dense mask, in plain torch, to check results against.

    It computes in float32, or in float64 if given that. Its memory is quadratic in tokens.
    """
    return attention(
        q, k, v, cu_seqlens, cu_seqlens_k=cu_seqlens_k, causal=causal, scale=scale, window=window,
        softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, dropout_p=dropout_p,
        return_lse=return_lse, backend="reference",
    )  # fmt: skip


def run(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Boundaries, **keywords: Unpack[AttentionKeywords]
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. This is `attention` for the package's own adapters.

    It also reads `[batch, row_length, heads, head_dim]` in place, with offsets into all its tokens.
    """
    if not (isinstance(cu_seqlens, Layout) and ops.is_eager(q)):
        return _dispatch(build_call(q, k, v, cu_seqlens, **keywords))
    q, k, v = apply_autocast(q, k, v)
    key = repeats.signature(q, k, v, keywords)
    if (results := repeats.attend(q, k, v, cu_seqlens, key)) is None:
        call = build_call(q, k, v, cu_seqlens, **keywords)
        results = _dispatch(call)
        repeats.remember(call, cu_seqlens, key, keywords)
    return results


def _dispatch(call: Call) -> tuple[Tensor, Tensor]:
    check_backend(call.backend)
    return dense(call) if call.backend == "reference" else ops.attend(call)


def check_backend(backend: str) -> None:
    if backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {BACKEND_NAMES}, got {backend!r}")


def dense(call: Call, precise: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """`call` on the dense reference, computed in the dtype `precise`."""
    if reason := _REFERENCE_SUPPORTS.why_refused(call):
        raise ValueError(f"backend='reference' cannot run this call: {reason}")
    q, k, v = (x.flatten(0, -3) for x in (call.q, call.k, call.v))
    q_segments = call.cu_seqlens_q, call.seqused_q
    kv_segments = q_segments if call.cu_seqlens_k is None else (call.cu_seqlens_k, call.seqused_k)
    with torch.autocast(q.device.type, enabled=False):
        out, lse = dense_attention(
            q, k, v, q_segments, kv_segments, scale=call.scale,
            window=(call.window_left, call.window_right), softcap=call.softcap,
            alibi_slopes=call.alibi_slopes, sinks=call.sinks, dropout_p=call.dropout_p,
            tree=call.tree, precise=precise,
        )  # fmt: skip
    return out.view(*call.q.shape[:-1], v.shape[-1]), lse
