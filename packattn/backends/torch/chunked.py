"""A batch with any options, a chunk of queries at a time, so that memory stays linear.

Inside, queries are `[documents, kv_heads, length, group, head_dim]`. So a group's heads are rows of
one GEMM, which reads their KV head once, and sums its gradient.

An op whose vector loop and scalar tail round differently, as `sigmoid` and `logaddexp` do on a CPU,
would make a document's bits depend on its place in the batch. None is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packattn.backends import dropout
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.torch.batch import Batch

CHUNK = 256  # queries


class _Chunk(NamedTuple):
    queries: slice
    keys: slice
    scores: Tensor  # [documents, kv_heads, queries, group, keys]; minus infinity where masked
    derivative: Tensor | float  # of the scores with respect to QK^T
    keep: Tensor | None  # dropout's factor: 0, or 1 / (1 - dropout_p)


def forward(call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = _grouped(q, call), _kv_heads_first(k), _kv_heads_first(v)
    sinks = None if call.sinks is None else _by_head(call.sinks, q)
    out, lse = q.new_empty(*q.shape[:4], v.shape[3]), q.new_empty(*q.shape[:4], 1)
    for queries, keys, scores, _, keep in _chunks(call, batch, q, k):
        row_max = scores.amax(4, keepdim=True)
        if sinks is not None:
            row_max = torch.maximum(row_max, sinks)
        p = scores.sub_(row_max).exp_()
        row_sum = p.sum(4, keepdim=True)
        if sinks is not None:
            row_sum += (sinks - row_max).exp_()
        p /= row_sum
        _part(out, queries).copy_(_times(p if keep is None else p.mul_(keep), _part(v, keys)))
        _part(lse, queries).copy_(row_sum.log_().add_(row_max))
    return _ungrouped(out), _ungrouped(lse[..., 0])


def backward(
    call: Call,
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> Gradients:
    # Under an infinite LSE every probability is 0, so a copy of a query adds to no gradient.
    lse = batch.queries.fill_copies(lse, torch.inf)
    q, out, d_out, lse = (_grouped(x, call) for x in (q, out, d_out, lse[..., None]))
    k, v = _kv_heads_first(k), _kv_heads_first(v)
    delta = (d_out * out).sum(4, keepdim=True)
    if d_lse is not None:
        delta -= _grouped(d_lse[..., None], call)
    d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for queries, keys, scores, derivative, keep in _chunks(call, batch, q, k):
        p, d_chunk = scores.sub_(_part(lse, queries)).exp_(), _part(d_out, queries)
        dp = _times(d_chunk, _part(v, keys).mT)
        ds = (dp if keep is None else dp.mul_(keep)).sub_(_part(delta, queries))
        ds.mul_(p).mul_(derivative)
        _part(d_q, queries).copy_(_times(ds, _part(k, keys)))
        _part(d_k, keys).add_(_summed_over_rows(ds, _part(q, queries)))
        _part(d_v, keys).add_(_summed_over_rows(p if keep is None else p.mul_(keep), d_chunk))
    d_sinks = None
    if call.sinks is not None:
        d_sinks = -((_by_head(call.sinks, q) - lse).exp_() * delta).sum((0, 2, 4)).flatten()
    return Gradients(_ungrouped(d_q), d_k.transpose(1, 2), d_v.transpose(1, 2), d_sinks)


def _chunks(call: Call, batch: Batch, q: Tensor, k: Tensor) -> Iterator[_Chunk]:
    """The scores of each chunk of queries over its KV range."""
    count, _, q_length, _, _ = q.shape
    kv_length = k.shape[2]
    unbounded = q_length + kv_length
    left, right = (unbounded if n < 0 else n for n in (call.window_left, call.window_right))
    tokens, kv_tokens = batch.queries.tokens(), batch.keys.tokens()
    last_key = (kv_tokens[:, -1:] - kv_tokens[:, :1]).view(count, 1, 1, 1, 1)
    if batch.positions is None:
        # A copy of a query has that query's position, so it too sees a key.
        positions = (tokens - tokens[:, -1:]).view(count, 1, -1, 1, 1) + last_key
    else:
        positions = batch.positions.to(q.device).view(1, 1, -1, 1, 1)
    for start in range(0, q_length, CHUNK):
        queries, keys = slice(start, start + CHUNK), slice(0, kv_length)
        if max(q_length, kv_length) > CHUNK:  # one document, with no padding
            first = start + kv_length - q_length
            last = first + CHUNK - 1
            if batch.positions is not None:
                first, last = map(int, batch.positions[queries].aminmax())
            keys = slice(max(first - left, 0), min(last + 1 + right, kv_length))
        key = torch.arange(keys.start, keys.stop, device=q.device)
        ahead = key - _part(positions, queries)

        scores = _times(_part(q, queries), _part(k, keys).mT).mul_(call.scale)
        derivative: Tensor | float = call.scale
        if call.softcap:
            capped = scores.div_(call.softcap).tanh_()
            scores, derivative = capped * call.softcap, (1 - capped * capped) * call.scale
        if (slopes := call.alibi_slopes) is not None:
            if slopes.ndim == 2:
                slopes = slopes[batch.segments()]
            scores -= _by_head(slopes, q) * ahead.abs()
        scores.masked_fill_((ahead < -left) | (ahead > right) | (key > last_key), -torch.inf)

        keep = None
        if call.dropout_seed is not None:
            heads = torch.arange(call.q.shape[-2], device=q.device).view(q.shape[1], 1, -1, 1)
            token = _part(tokens.view(count, 1, -1, 1, 1), queries)
            if call.tree is not None:
                key = key + kv_tokens[:, :1].view(count, 1, 1, 1, 1)
            kept = dropout.kept(call.dropout_seed, call.dropout_p, heads, token, key)
            keep = kept.to(q.dtype).mul_(dropout.keep_gain(call.dropout_p))
        yield _Chunk(queries, keys, scores, derivative, keep)


def _part(x: Tensor, tokens: slice) -> Tensor:
    """Most batches are one chunk, and even a view is an op."""
    return x if tokens.start == 0 and tokens.stop >= x.shape[2] else x[:, :, tokens]


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    """`[..., queries, group, m]` times `[..., m, n]`."""
    documents, kv_heads, queries, group, m = rows.shape
    product = torch.bmm(rows.view(-1, queries * group, m), matrices.flatten(0, 1))
    return product.view(documents, kv_heads, queries, group, -1)


def _summed_over_rows(a: Tensor, b: Tensor) -> Tensor:
    """`[..., m, n]`, from `[..., queries, group, m]` and `[..., queries, group, n]`."""
    documents, kv_heads, queries, group, m = a.shape
    a, b = (x.view(documents * kv_heads, queries * group, -1) for x in (a, b))
    return torch.bmm(a.mT, b).view(documents, kv_heads, m, -1)


def _kv_heads_first(x: Tensor) -> Tensor:
    """A dense copy in float32 or float64, with axes 1 and 2 exchanged."""
    precise = torch.promote_types(x.dtype, torch.float32)
    return x.transpose(1, 2).to(precise, memory_format=torch.contiguous_format, copy=True)


def _grouped(x: Tensor, call: Call) -> Tensor:
    return _kv_heads_first(torch.unflatten(x, 2, (call.k.shape[-2], -1)))


def _ungrouped(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2, 3)


def _by_head(x: Tensor, q: Tensor) -> Tensor:
    """From `[heads]` or `[documents, heads]`."""
    return x.view(-1, q.shape[1], 1, q.shape[3], 1).to(q.dtype)
