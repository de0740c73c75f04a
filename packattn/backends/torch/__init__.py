"""The `torch` backend: one document at a time, from torch's own ops. It runs anything, anywhere.

It reads `cu_seqlens` on the host, so on a GPU it syncs.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call, SupportedOptions
from packattn.backends.protocol import Gradients, empty_results, token_count
from packattn.backends.torch import chunked, fused
from packattn.backends.torch.document import Document

SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right", "softcap",
    "alibi_slopes", "sinks", "dropout_p", "dropout_seed", "deterministic",
)  # fmt: skip


def why_unusable(device: torch.device) -> str | None:
    return None


def why_refused(call: Call) -> str | None:
    return None


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(call.q, call.v)
    documents = list(_documents(call))
    if sum(len(document.queries) for document in documents) < token_count(call.q):
        out.zero_()
        lse.fill_(-torch.inf)
    all_out, all_lse = _heads_first(out), lse[None]
    with torch.autocast(call.q.device.type, enabled=False):
        for document in documents:
            method = fused if fused.covers(call, document) else chunked
            part, part_lse = method.forward(call, document)
            document.of_queries(all_out).copy_(part)
            document.of_queries(all_lse).copy_(part_lse)
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    d_sinks = None if call.sinks is None else torch.zeros_like(call.sinks)
    documents = list(_documents(call))
    if sum(len(document.queries) for document in documents) < token_count(call.q):
        d_q.zero_()
    if sum(len(document.keys) for document in documents) < token_count(call.k):
        d_k.zero_()
        d_v.zero_()
    all_out, all_d_out, all_d_q, all_d_k, all_d_v = map(_heads_first, (out, d_out, d_q, d_k, d_v))
    with torch.autocast(call.q.device.type, enabled=False):
        for document in documents:
            part_out, part_lse, part_d_out = map(
                document.of_queries, (all_out, lse[None], all_d_out)
            )
            saved = part_out, part_lse, part_d_out
            if d_lse is None and fused.covers(call, document):
                part = fused.backward(call, document, *saved)
            else:
                part_d_lse = None if d_lse is None else document.of_queries(d_lse[None])
                part = chunked.backward(call, document, *saved, d_lse=part_d_lse)
            document.of_queries(all_d_q).copy_(part.q)
            document.of_keys(all_d_k).copy_(part.k)
            document.of_keys(all_d_v).copy_(part.v)
            if d_sinks is not None and part.sinks is not None:
                d_sinks += part.sinks
    return Gradients(d_q, d_k, d_v, d_sinks)


def _heads_first(x: Tensor) -> Tensor:
    """As `[1, heads, tokens, head_dim]`."""
    return (x[None] if x.ndim == 3 else x.flatten(0, 1)[None]).transpose(1, 2)


def _documents(call: Call) -> Iterator[Document]:
    """The documents that have both queries and keys."""
    if gpu.driver.is_capturing(call.q.device):
        raise RuntimeError(
            "the 'torch' backend reads cu_seqlens on the host, so it cannot be captured"
        )
    q_spans = _spans(call.cu_seqlens_q, call.seqused_q)
    kv_spans = q_spans if call.cu_seqlens_k is None else _spans(call.cu_seqlens_k, call.seqused_k)
    q, k, v = ((x[None] if x.ndim == 3 else x).transpose(1, 2) for x in (call.q, call.k, call.v))
    for segment, (queries, keys) in enumerate(zip(q_spans, kv_spans, strict=True)):
        if queries and keys:
            yield Document(segment, queries, keys, _cut(q, queries), _cut(k, keys), _cut(v, keys))


def _spans(cu_seqlens: Tensor, seqused: Tensor | None) -> list[range]:
    lengths = cu_seqlens.diff() if seqused is None else seqused
    return [
        range(a, a + n) for a, n in zip(cu_seqlens[:-1].tolist(), lengths.tolist(), strict=True)
    ]


def _cut(x: Tensor, span: range) -> Tensor:
    row, start = divmod(span.start, x.shape[2])
    return (x if len(x) == 1 else x[row : row + 1]).narrow(2, start, len(span))
