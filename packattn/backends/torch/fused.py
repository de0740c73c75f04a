"""Plain documents on a CPU, by the fused kernel behind torch's own SDPA.

It takes a batch of documents of one length, or each document where it lies in the pack.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from packattn.backends.call import Call, SupportedOptions
from packattn.backends.protocol import Gradients
from packattn.backends.torch.batch import Batch, Document
from packattn.torch_private import copy_each, cpu_flash_backward, cpu_flash_forward

SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right",
    "deterministic", "tree",
)  # fmt: skip


def takes(call: Call) -> bool:
    """Whether the kernel can run those documents of `call` that `covers` allows."""
    return (
        call.q.is_cpu
        and call.q.shape[-1] == call.v.shape[-1]
        and call.q.shape[-1] * call.q.itemsize % 16 == 0  # BLAS rounds by each row's alignment
        and call.scale > 0  # the kernel masks with minus infinity and then scales
        and SUPPORTS.why_refused(call) is None
    )


def covers(call: Call, queries: int, keys: int) -> bool:
    """The kernel's only masks are none, and top-left causal."""
    sees_all_before = not 0 <= call.window_left < keys - 1
    sees_all_after = not 0 <= call.window_right < queries - 1
    return sees_all_before and (sees_all_after or (call.window_right == 0 and queries == keys))


def forward(call: Call, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    inputs = _heads_first(*map(_row_major, (q, k, v)))
    results = cpu_flash_forward(
        *inputs, 0.0, _is_causal(call, batch.documents[0]), scale=call.scale
    )
    out, lse = _heads_first(*results)
    return out, lse


def backward(
    call: Call,
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
) -> Gradients:
    q, k, v, out, d_out = _widened(q, k, v, out, d_out)
    inputs = _heads_first(d_out, *map(_row_major, (q, k, v)), out, lse)
    is_causal = _is_causal(call, batch.documents[0])
    return Gradients(*_heads_first(*cpu_flash_backward(*inputs, 0.0, is_causal, scale=call.scale)))


def forward_each(
    call: Call, documents: Sequence[Document], q: Tensor, k: Tensor, v: Tensor, *results: Tensor
) -> None:
    """Writes the documents' parts of `results`, the output and the LSE. Tokens are axis 0."""
    of_queries = _cut([each.queries for each in documents], _row_major(q), *results)
    of_keys = _cut([each.keys for each in documents], _row_major(k), _row_major(v))
    for document, (q, *parts), (k, v) in zip(documents, of_queries, of_keys, strict=True):
        is_causal = _is_causal(call, document)
        copy_each(parts, cpu_flash_forward(q, k, v, 0.0, is_causal, scale=call.scale))


def backward_each(
    call: Call,
    documents: Sequence[Document],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    gradients: Gradients,
) -> None:
    """Likewise, for `gradients`."""
    q, k, v, out, d_out = _widened(q, k, v, out, d_out)
    queries, keys = [each.queries for each in documents], [each.keys for each in documents]
    of_queries = _cut(queries, _row_major(q), out, lse, d_out, gradients.q)
    of_keys = _cut(keys, _row_major(k), _row_major(v), gradients.k, gradients.v)
    for document, (q, out, lse, d_out, d_q), (k, v, d_k, d_v) in zip(
        documents, of_queries, of_keys, strict=True
    ):
        is_causal = _is_causal(call, document)
        parts = cpu_flash_backward(d_out, q, k, v, out, lse, 0.0, is_causal, scale=call.scale)
        copy_each((d_q, d_k, d_v), parts)


def _cut(spans: Sequence[range], *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each of the rising `spans`, its views of `tensors`, as `[1, heads, length, ...]`."""
    sizes, places, end = [], [], 0
    for span in spans:
        if span.start > end:
            sizes.append(span.start - end)
        places.append(len(sizes))
        sizes.append(len(span))
        end = span.stop
    sizes.append(len(tensors[0]) - end)
    pieces = (x[None].transpose(1, 2).split_with_sizes(sizes, 2) for x in tensors)
    return map(list(zip(*pieces, strict=True)).__getitem__, places)


def _is_causal(call: Call, document: Document) -> bool:
    return call.window_right == 0 and len(document.queries) > 1


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """And back again."""
    return [x.transpose(1, 2) for x in tensors]


def _widened(*tensors: Tensor) -> Sequence[Tensor]:
    """The backward sums dK and dV in its inputs' dtype, over each head and block of queries."""
    return tensors if tensors[0].itemsize > 2 else [x.float() for x in tensors]


def _row_major(x: Tensor) -> Tensor:
    """The kernel hands each head to BLAS as a row-major matrix, and does not check that it is."""
    if x.stride(-1) == 1 and x.shape[-1] <= x.stride(-3) < 2**24:
        return x
    return x.clone(memory_format=torch.contiguous_format)
