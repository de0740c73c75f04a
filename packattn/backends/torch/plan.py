"""Sorts a call's documents into batches.

A document's method and its padded length follow from its own lengths, never from its neighbours'.
The number of matrices can change a GEMM's rounding too, so a small batch is filled up with copies:
on a GPU to its full size, and on a CPU until each thread has a matrix and none has to be split.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from packattn.backends.call import Call
from packattn.backends.torch import chunked, fused
from packattn.backends.torch.batch import Batch, Document, Rows


class Batching(NamedTuple):
    widths: tuple[int, ...]  # a document is padded to the next of these; a longer one runs alone
    fills_up: bool


ON_CPU = Batching((4, *range(8, 65, 8)), fills_up=False)
# Where each op is a launch, longer documents are worth their padding too.
ON_GPU = Batching((*ON_CPU.widths, 96, 128, 192, chunked.CHUNK), fills_up=True)

# The limits of a batch. They bound its memory, and the work that is spent on copies.
_MAX_TOKENS = 2048
_MAX_SCORES = 2**21  # over all heads

# The fused kernel reads a document in place, so a batch must repay its gathers in saved calls.
_FUSED_MAX_ELEMENTS = 2**12  # of a document's q
_FUSED_MIN_DOCUMENTS = 32


class _Bucket(NamedTuple):
    is_fused: bool
    q_width: int
    kv_width: int
    capacity: int = 1  # the most documents in a batch
    fewest: int = 1  # with copies


class Plan:
    """The documents that have both queries and keys, without the queries that see no key."""

    def __init__(self, call: Call, *, may_fuse: bool) -> None:
        self._call, documents = call, _documents(call)
        self.queries = sum(len(document.queries) for document in documents)
        self.keys = sum(len(document.keys) for document in documents)

        bucket_of = cache(partial(_bucket, call, may_fuse and fused.takes(call)))
        self._buckets: dict[_Bucket, list[Document]] = defaultdict(list)
        for document in documents:
            self._buckets[bucket_of(len(document.queries), len(document.keys))].append(document)

        self.in_place: list[Document] = []  # for the fused kernel, in the order of the pack
        for bucket, members in list(self._buckets.items()):
            if bucket.is_fused and min(bucket.capacity, len(members)) < _FUSED_MIN_DOCUMENTS:
                self.in_place += self._buckets.pop(bucket)
        self.in_place.sort()

    def batches(self) -> Iterator[tuple[bool, Batch]]:
        """The other documents: each batch, and whether the fused kernel takes it."""
        device, is_cross = self._call.q.device, self._call.cu_seqlens_k is not None
        for (is_fused, q_width, kv_width, capacity, fewest), members in self._buckets.items():
            for first in range(0, len(members), capacity):
                part = members[first : first + capacity]
                count = max(len(part), fewest)
                queries = keys = Rows([each.queries for each in part], count, q_width, device)
                if is_cross:
                    keys = Rows([each.keys for each in part], count, kv_width, device)
                yield is_fused, Batch(part, queries, keys)


def _bucket(call: Call, may_fuse: bool, queries: int, keys: int) -> _Bucket:
    heads, head_dim = call.q.shape[-2:]
    kv_heads, longest = call.k.shape[-2], max(queries, keys)
    if may_fuse and fused.covers(call, queries, keys):
        # With one KV head, a document alone leaves the threads to BLAS, which rounds otherwise.
        may_batch = longest * heads * head_dim <= _FUSED_MAX_ELEMENTS and kv_heads > 1
        return _Bucket(True, queries, keys, _MAX_TOKENS // longest if may_batch else 1)
    widths, fills_up = ON_CPU if call.q.is_cpu else ON_GPU
    if longest <= widths[-1]:
        q_width, kv_width = (widths[bisect.bisect_left(widths, n)] for n in (queries, keys))
        capacity = min(
            _MAX_TOKENS // max(q_width, kv_width), _MAX_SCORES // (heads * q_width * kv_width)
        )
        if capacity > 1:
            fewest = capacity if fills_up else -(-torch.get_num_threads() // kv_heads)
            return _Bucket(False, q_width, kv_width, capacity, min(fewest, capacity))
    return _Bucket(False, queries, keys)


def _documents(call: Call) -> list[Document]:
    q_spans = kv_spans = _spans(call.cu_seqlens_q, call.seqused_q)
    if call.cu_seqlens_k is not None:
        kv_spans = _spans(call.cu_seqlens_k, call.seqused_k)
        if (right := call.window_right) >= 0:
            q_spans = [q[-len(k) - right :] for q, k in zip(q_spans, kv_spans, strict=True)]
    pairs = enumerate(zip(q_spans, kv_spans, strict=True))
    return [Document(segment, q, k) for segment, (q, k) in pairs if q and k]


def _spans(cu_seqlens: Tensor, seqused: Tensor | None) -> list[range]:
    offsets = cu_seqlens.tolist()
    if seqused is None:
        return list(map(range, offsets, offsets[1:]))
    return [range(a, a + n) for a, n in zip(offsets, seqused.tolist(), strict=False)]
