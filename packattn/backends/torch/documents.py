"""A call's documents, in the batches of its plan."""

from __future__ import annotations

import torch
from torch import Tensor

from packattn.backends.call import Call
from packattn.backends.protocol import Gradients, empty_results, token_count
from packattn.backends.torch import chunked, fused
from packattn.backends.torch.batch import Batch
from packattn.backends.torch.plan import Plan


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(call.q, call.v)
    plan = Plan(call, may_fuse=True)
    if plan.queries < token_count(call.q):
        out.zero_()
        lse.fill_(-torch.inf)
    q, k, v = by_token(call.q, call.k, call.v)
    results = *by_token(out), lse.T
    if plan.in_place:
        fused.forward_each(call, plan.in_place, q, k, v, *results)
    for is_fused, batch in plan.batches():
        queries, keys = batch.queries, batch.keys
        parts = (fused if is_fused else chunked).forward(
            call, batch, queries.gather(q), keys.gather(k), keys.gather(v)
        )
        for result, part in zip(results, parts, strict=True):
            queries.scatter(result, part)
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    d_sinks = None if call.sinks is None else torch.zeros_like(call.sinks)
    plan = Plan(call, may_fuse=d_lse is None)
    if plan.queries < token_count(call.q):
        d_q.zero_()
    if plan.keys < token_count(call.k):
        d_k.zero_()
        d_v.zero_()
    q, k, v, out, d_out = by_token(call.q, call.k, call.v, out, d_out)
    results = Gradients(*by_token(d_q, d_k, d_v))
    if plan.in_place:
        fused.backward_each(call, plan.in_place, q, k, v, out, lse.T, d_out, results)
    for is_fused, batch in plan.batches():
        part = backward_batch(call, batch, is_fused, q, k, v, out, lse, d_out, d_lse)
        batch.queries.scatter(results.q, part.q)
        batch.keys.scatter(results.k, part.k)
        batch.keys.scatter(results.v, part.v)
        if d_sinks is not None and part.sinks is not None:
            d_sinks += part.sinks
    return Gradients(d_q, d_k, d_v, d_sinks)


def backward_batch(
    call: Call,
    batch: Batch,
    is_fused: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> Gradients:
    """One batch's gradients, from the tensors of the whole pack."""
    queries, keys = batch.queries, batch.keys
    inputs = queries.gather(q), keys.gather(k), keys.gather(v)
    saved = queries.gather(out), queries.gather(lse.T), queries.gather(d_out)
    if is_fused:
        return fused.backward(call, batch, *inputs, *saved)
    part_d_lse = None if d_lse is None else queries.gather(d_lse.T)
    return chunked.backward(call, batch, *inputs, *saved, part_d_lse)


def by_token(*tensors: Tensor) -> list[Tensor]:
    """As `[tokens, heads, head_dim]`."""
    return [x.flatten(0, -3) for x in tensors]
