"""Trees: an online softmax whose blocks of keys are the segments.

A segment's keys are seen by its subtree, which is one range of queries. So each segment is one
block of the attention matrix, however deep it lies, and its K and V are read once, where they are.

              keys:  0 1 2 3
                  0  a . . .        The blocks of a root with two children, of which the
         queries  1  a b . .        first has a child too. Those of causal leaves, c and d,
                  2  a b c .        are ordinary documents, and run in their batches.
                  3  a . . d
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from packattn import tree
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.torch import chunked, documents, fused
from packattn.backends.torch.batch import Batch, Document, Rows
from packattn.backends.torch.documents import by_token


class _Blocks:
    def __init__(self, call: Call) -> None:
        assert call.tree is not None
        self._table, self._offsets = call.tree.cpu(), call.cu_seqlens_q.cpu()
        self.tokens = int(self._offsets[-1])
        self._call = call._replace(sinks=None)
        is_document = tree.is_leaf(self._table) & (self._table[:-1, tree.BIDIRECTIONAL] == 0)
        lengths = self._offsets.diff()
        self._others = (lengths * ~is_document).nonzero()[:, 0]
        self.leaves = self._call._replace(
            cu_seqlens_q=self._offsets, seqused_q=lengths * is_document, window_right=0
        )

    def others(self, *, may_fuse: bool) -> Iterator[tuple[bool, Call, Batch]]:
        """Each other segment's block, and whether the fused kernel takes it."""
        call, device = self._call, self._call.q.device
        offsets, left = self._offsets.tolist(), call.window_left
        lag = self._offsets[:-1] - self._table[:-1, tree.POSITION]
        all_positions = torch.arange(self.tokens, device="cpu")
        all_positions -= lag.repeat_interleave(self._offsets.diff())
        may_fuse = may_fuse and fused.takes(call)
        for segment, row in zip(
            self._others.tolist(), self._table[self._others].tolist(), strict=True
        ):
            keys = range(offsets[segment], offsets[segment + 1])
            subtree = range(keys.start, row[tree.SUBTREE_STOP])
            right = call.window_right if row[tree.BIDIRECTIONAL] else 0
            queries = Rows([subtree], 1, len(subtree), device)
            positions = all_positions[subtree.start : subtree.stop] - row[tree.POSITION]
            is_windowed = left >= 0 and left < int(positions.max())
            if is_windowed:
                sees_a_key = (positions < len(keys) + left).nonzero()[:, 0]
                queries, positions = queries.only(sees_a_key), positions[sees_a_key]
            batch = Batch(
                [Document(segment, subtree, keys)],
                queries,
                Rows([keys], 1, len(keys), device),
                positions,
            )
            is_fused = may_fuse and not (is_windowed or 0 < right < len(keys) - 1)
            yield is_fused, call._replace(window_right=right), batch


def forward(call: Call) -> tuple[Tensor, Tensor]:
    blocks = _Blocks(call)
    out, lse = documents.forward(blocks.leaves)
    out = out.to(lse.dtype)
    q, k, v, acc = by_token(call.q, call.k, call.v, out)
    for is_fused, block_call, batch in blocks.others(may_fuse=True):
        queries, keys = batch.queries, batch.keys
        part = (fused if is_fused else chunked).forward(
            block_call, batch, queries.gather(q), keys.gather(k), keys.gather(v)
        )
        so_far = queries.gather(acc), queries.gather(lse.T)
        _accumulate(*so_far, *part)
        queries.scatter(acc, so_far[0])
        queries.scatter(lse.T, so_far[1])
    if call.sinks is not None:  # a sink is one more key, whose value is 0
        _accumulate(acc[: blocks.tokens], lse.T[: blocks.tokens], None, call.sinks)
    return out.to(q.dtype), lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    """Given the whole softmax's output and LSE, each block yields its own terms of the gradient."""
    blocks = _Blocks(call)
    d_q, d_k, d_v, _ = documents.backward(blocks.leaves, out, lse, d_out, d_lse)
    d_q = d_q.to(lse.dtype)
    q, k, v, out, d_out = by_token(call.q, call.k, call.v, out, d_out)
    results = Gradients(*by_token(d_q, d_k, d_v))
    for is_fused, block_call, batch in blocks.others(may_fuse=d_lse is None):
        queries, keys = batch.queries, batch.keys
        part = documents.backward_batch(
            block_call, batch, is_fused, q, k, v, out, lse, d_out, d_lse
        )
        queries.scatter(results.q, queries.gather(results.q).add_(part.q))
        keys.scatter(results.k, part.k)
        keys.scatter(results.v, part.v)
    d_sinks = None
    if call.sinks is not None:
        real = slice(blocks.tokens)
        delta = (d_out[real].to(lse.dtype) * out[real]).sum(2).T
        if d_lse is not None:
            delta -= d_lse[:, real]
        d_sinks = -((call.sinks[:, None] - lse[:, real]).exp_() * delta).sum(1)
    return Gradients(d_q.to(q.dtype), d_k, d_v, d_sinks)


def _accumulate(out: Tensor, lse: Tensor, block_out: Tensor | None, block_lse: Tensor) -> None:
    """Takes a block into the softmax so far, in place. chunked.py says why not by `logaddexp`."""
    row_max = torch.maximum(lse, block_lse)
    weight, block_weight = (lse - row_max).exp_(), (block_lse - row_max).exp_()
    row_sum = weight + block_weight
    out.mul_(weight.div_(row_sum)[..., None])
    if block_out is not None:
        out.add_(block_out * block_weight.div_(row_sum)[..., None])
    lse.copy_(row_sum.log_().add_(row_max))
