"""The dense reference and its gradients, one block of queries at a time to bound memory."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packattn import api
from packattn.arguments import build_call
from packattn.backend_checks.config import Inputs, Results, differentiate
from packattn.backends.call import Call
from packattn.layout import Boundaries
from packattn.tree import BIDIRECTIONAL, PARENT

_CPU = torch.device("cpu")
_SCORES_PER_BLOCK, _SCORES_PER_BLOCK_ON_A_GPU = 1 << 23, 1 << 27  # over all heads


def dense(
    inputs: Inputs,
    layout: Boundaries,
    dtype: torch.dtype,
    *,
    device: torch.device = _CPU,
    **options: Any,
) -> Results:
    """The reference on `device`, with each step of a block in `dtype`."""
    options = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in options.items()}
    q, k, v, d_out, d_lse = inputs.map(lambda x: x.detach().to(device))
    call = build_call(q, k, v, layout, **options)
    sinks = None if call.sinks is None else call.sinks.to(dtype)

    zeros = partial(torch.zeros, dtype=torch.promote_types(dtype, torch.float32), device=device)
    results = {
        "out": zeros(d_out.shape),
        "lse": zeros(q.shape[1], q.shape[0]).fill_(-torch.inf),
        "dq": zeros(q.shape),
        "dk": zeros(k.shape),
        "dv": zeros(v.shape),
    }
    if sinks is not None:
        results["dsinks"] = zeros(sinks.shape)
    for queries, keys in _blocks(call):
        block = Inputs(
            q[queries], k[keys], v[keys], d_out[queries],
            d_lse=None if d_lse is None else d_lse[:, queries].to(device, dtype),
        ).map(lambda x: x.to(dtype))  # fmt: skip
        attend = partial(_attend, _shifted(call, queries, keys))
        found = differentiate(attend, block, sinks)
        results["out"][queries], results["dq"][queries] = found["out"], found["dq"]
        results["lse"][:, queries] = found["lse"]
        results["dk"][keys] += found["dk"]
        results["dv"][keys] += found["dv"]
        if sinks is not None:
            results["dsinks"] += found["dsinks"]
    return results


def _blocks(call: Call) -> Iterator[tuple[slice, slice]]:
    """Queries, and all the keys that they can see: several short segments, or part of one."""
    scores = _SCORES_PER_BLOCK_ON_A_GPU if call.q.is_cuda else _SCORES_PER_BLOCK
    scores //= call.q.shape[1]  # for each head
    shared_queries = math.isqrt(scores) // 2  # short segments share a block, up to this many
    q_offsets = call.cu_seqlens_q.tolist()
    kv_offsets = q_offsets if call.cu_seqlens_k is None else call.cu_seqlens_k.tolist()
    is_causal = call.cu_seqlens_k is None and call.window_right == 0
    roots = list(range(len(q_offsets)))
    if call.tree is not None:
        is_causal |= not call.tree[:, BIDIRECTIONAL].any()
        for segment, parent in enumerate(call.tree[:, PARENT].tolist()):
            roots[segment] = segment if parent < 0 else roots[parent]
    start = 0
    while start < q_offsets[-1]:
        first = bisect_right(q_offsets, start) - 1  # the block has segments first:last
        last = max(bisect_right(q_offsets, start + shared_queries) - 1, first + 1)
        kv_start, kv_stop = kv_offsets[roots[first]], kv_offsets[last]
        most_queries = scores // max(kv_stop - kv_start, 1)
        stop = min(start + max(most_queries, 1), q_offsets[last])
        yield slice(start, stop), slice(kv_start, stop if is_causal else kv_stop)
        start = stop


def _shifted(call: Call, queries: slice, keys: slice) -> Call:
    """With offsets that count from the block's start, so that each token keeps its position."""
    cu_seqlens_k, seqused_k = call.cu_seqlens_k, call.seqused_k
    if cu_seqlens_k is None:
        cu_seqlens_k, seqused_k = call.cu_seqlens_q, call.seqused_q
    return call._replace(
        cu_seqlens_q=call.cu_seqlens_q - queries.start,
        cu_seqlens_k=cu_seqlens_k - keys.start,
        seqused_k=seqused_k,
    )


def _attend(
    call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    return api.dense(call._replace(q=q, k=k, v=v, sinks=sinks), q.dtype)
