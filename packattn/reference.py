"""The oracle: attention over a dense tokens-by-tokens mask, differentiated by autograd.

It is written to be read, not to be fast, and it shares no range or mask code with the backends.
Its memory is quadratic in tokens, and a NaN in one document reaches the others.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.tree import BIDIRECTIONAL, PARENT


class _TokenLabels(NamedTuple):
    segment: Tensor
    from_end: Tensor  # 0 for a document's last token, -1 for the one before, and so on
    real: Tensor


def dense_attention(
    q: Tensor,  # [tokens, heads, head_dim]
    k: Tensor,
    v: Tensor,
    q_segments: tuple[Tensor, Tensor | None],  # cu_seqlens and seqused
    kv_segments: tuple[Tensor, Tensor | None],
    *,
    scale: float,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dropout_p: float,
    tree: Tensor | None = None,  # only what the user gave is read: parents, and the flags
    precise: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, computed in `precise`: by default float32, or float64 for float64."""
    queries = _label(*q_segments, q.shape[0])
    keys = _label(*kv_segments, k.shape[0])
    ahead = keys.from_end[None, :] - queries.from_end[:, None]  # documents align at their ends
    mask = queries.segment[:, None] == keys.segment[None, :]
    if tree is not None:
        # Within a segment nothing changes. Between two, their ends lie a stretch of path apart.
        on_path = _on_path(tree[:, PARENT])
        ends = (on_path * F.pad(q_segments[0].diff(), (0, 1))).sum(1)
        ahead = ahead + ends[None, keys.segment] - ends[queries.segment, None]
        is_bidirectional = tree[queries.segment, BIDIRECTIONAL, None] != 0
        mask = on_path[queries.segment][:, keys.segment] & (is_bidirectional | (ahead <= 0))
    mask = mask & queries.real[:, None] & keys.real[None, :]
    if window[0] >= 0:
        mask = mask & (ahead >= -window[0])
    if window[1] >= 0:
        mask = mask & (ahead <= window[1])
    sees_no_key = ~mask.any(1)

    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    precise = precise or torch.promote_types(dtype, torch.float32)
    q = q.to(precise)
    k = k.to(precise).repeat_interleave(group, 1)
    v = v.to(precise).repeat_interleave(group, 1)

    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        if alibi_slopes.ndim == 1:
            slopes = alibi_slopes[:, None]
        else:
            slopes = F.pad(alibi_slopes, (0, 0, 0, 1))[queries.segment].T
        scores = scores - slopes[:, :, None].to(precise) * ahead.abs()
    scores = scores.masked_fill(~mask, -torch.inf)

    # One more column holds the sink. It also gives a row with no key something to normalise.
    sink = scores.new_full((q.shape[1],), -torch.inf) if sinks is None else sinks.to(precise)
    column = torch.where(sees_no_key, 0.0, sink[:, None])
    scores = torch.cat([scores, column[:, :, None]], 2)
    p = F.dropout(scores.softmax(2)[:, :, :-1], dropout_p)
    out = torch.einsum("hqk,khd->qhd", p, v)
    return out.to(dtype).contiguous(), scores.logsumexp(2).masked_fill(sees_no_key, -torch.inf)


def _on_path(parents: Tensor) -> Tensor:
    """Entry `[i, j]` is whether segment `j` is `i` or one of its ancestors.

    In depth-first order, the subtree of `j` lasts until some segment's parent comes before `j`.
    """
    i = torch.arange(len(parents), device=parents.device)[:, None]
    j = i.T
    has_ended = ((i > j) & (parents[:, None] < j)).cumsum(0) > 0
    return (i >= j) & ~has_ended


def _label(cu_seqlens: Tensor, seqused: Tensor | None, tokens: int) -> _TokenLabels:
    token = torch.arange(tokens, device=cu_seqlens.device)
    segment = (cu_seqlens[None, 1:] <= token[:, None]).sum(1)
    ends = cu_seqlens[1:] if seqused is None else cu_seqlens[:-1] + seqused
    from_end = token + 1 - F.pad(ends, (0, 1))[segment]
    return _TokenLabels(segment, from_end, from_end <= 0)
