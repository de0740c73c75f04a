"""One document with any options, a chunk of queries at a time, so that memory stays linear.

Inside, queries are `[kv_heads, group, length, head_dim]`, and keys have a group of 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packattn.backends import dropout
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.torch.document import Document

CHUNK = 256  # queries


class _Chunk(NamedTuple):
    queries: slice
    keys: slice
    scores: Tensor  # minus infinity where masked
    derivative: Tensor | float  # of the scores with respect to QK^T
    keep: Tensor | float  # dropout's factor: 0, or 1 / (1 - dropout_p)


def forward(call: Call, document: Document) -> tuple[Tensor, Tensor]:
    q, k, v = (_grouped(x, document) for x in (document.q, document.k, document.v))
    out = q.new_zeros((*q.shape[:3], v.shape[3]))
    lse = q.new_full(q.shape[:3], -torch.inf)
    for chunk in _chunks(call, document, q, k):
        chunk_lse = chunk.scores.logsumexp(3, keepdim=True)
        p = chunk.scores.softmax(3)
        if call.sinks is not None:
            sinks = _by_head(call.sinks, q)
            p = p * torch.sigmoid(chunk_lse - sinks)
            chunk_lse = torch.logaddexp(chunk_lse, sinks)
        out[:, :, chunk.queries] = (p * chunk.keep) @ v[:, :, chunk.keys]
        lse[:, :, chunk.queries] = chunk_lse[..., 0]
    return _ungrouped(out), _ungrouped(lse)


def backward(
    call: Call, document: Document, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v, out, lse, d_out = (
        _grouped(x, document)
        for x in (document.q, document.k, document.v, out, lse[..., None], d_out)
    )
    delta = (d_out * out).sum(3, keepdim=True)
    if d_lse is not None:
        delta -= _grouped(d_lse[..., None], document)
    d_q, d_k, d_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    d_sinks = None if call.sinks is None else torch.zeros_like(call.sinks)
    for queries, keys, scores, derivative, keep in _chunks(call, document, q, k):
        p = (scores - lse[:, :, queries]).exp()
        dp = d_out[:, :, queries] @ v[:, :, keys].mT
        ds = p * (dp * keep - delta[:, :, queries]) * derivative
        d_q[:, :, queries] = ds @ k[:, :, keys]
        d_k[:, :, keys] += (ds.mT @ q[:, :, queries]).sum(1, keepdim=True)
        d_v[:, :, keys] += ((p * keep).mT @ d_out[:, :, queries]).sum(1, keepdim=True)
        if call.sinks is not None and d_sinks is not None:
            p_sink = (_by_head(call.sinks, q) - lse[:, :, queries]).exp()
            d_sinks -= (p_sink * delta[:, :, queries]).sum((2, 3)).flatten()
    return Gradients(_ungrouped(d_q), _ungrouped(d_k), _ungrouped(d_v), d_sinks)


def _chunks(call: Call, document: Document, q: Tensor, k: Tensor) -> Iterator[_Chunk]:
    """The scores of each chunk of queries over its KV range. Queries with no key are skipped."""
    q_length, kv_length = q.shape[2], k.shape[2]
    shift = kv_length - q_length
    left = kv_length if call.window_left < 0 else call.window_left
    right = q_length if call.window_right < 0 else call.window_right
    for start in range(max(0, -shift - right), q_length, CHUNK):
        stop = min(start + CHUNK, q_length)
        keys = slice(max(start + shift - left, 0), min(stop + shift + right, kv_length))
        query = torch.arange(start, stop, device=q.device)[:, None]
        key = torch.arange(keys.start, keys.stop, device=q.device)
        ahead = key - (query + shift)

        scores = q[:, :, start:stop] @ k[:, :, keys].mT * call.scale
        derivative: Tensor | float = call.scale
        if call.softcap:
            capped = torch.tanh(scores / call.softcap)
            scores, derivative = capped * call.softcap, (1 - capped * capped) * call.scale
        if (slopes := call.alibi_slopes) is not None:
            scores -= (
                _by_head(slopes if slopes.ndim == 1 else slopes[document.segment], q) * ahead.abs()
            )
        scores.masked_fill_((ahead < -left) | (ahead > right), -torch.inf)

        keep: Tensor | float = 1.0
        if call.dropout_seed is not None:
            heads = torch.arange(call.q.shape[-2], device=q.device).view(*q.shape[:2], 1, 1)
            token = query + document.queries.start
            kept = dropout.kept(call.dropout_seed, call.dropout_p, heads, token, key)
            keep = kept.to(q.dtype) * dropout.keep_gain(call.dropout_p)
        yield _Chunk(slice(start, stop), keys, scores, derivative, keep)


def _grouped(x: Tensor, document: Document) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    return torch.unflatten(x[0], 0, (document.k.shape[1], -1)).to(precise).contiguous()


def _ungrouped(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]


def _by_head(x: Tensor, q: Tensor) -> Tensor:
    return x.view(*q.shape[:2], 1, 1).to(q.dtype)
