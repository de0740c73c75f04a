"""Sequence parallelism for one pack, as in DeepSpeed Ulysses (arXiv 2309.14509).

Outside attention, the pack is sharded by tokens. One all-to-all reshards it by heads, each rank
attends over the whole pack with its own heads, and a second all-to-all reshards it by tokens. So
documents may cross ranks, and the load is even however long they are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from packattn import api
from packattn.arguments import apply_autocast, check_rank
from packattn.layout import Boundaries, Layout
from packattn.packing.examples import IGNORE
from packattn.packing.loss import targets_in_document

__all__ = ["SplitLayout", "attention", "split_batch"]


class SplitLayout:
    """A pack's boundaries, and which of its tokens each rank holds. Building one is local.

    Args:
        layout: Of the whole pack, and the same on every rank.
        tokens: In the whole pack, to divide evenly; or a count for each rank, which may be 0.
        group: The ranks that share the pack. The default is all of them.
    """

    def __init__(
        self,
        layout: Boundaries,
        tokens: int | Sequence[int],
        group: dist.ProcessGroup | None = None,
    ) -> None:
        ranks = dist.get_world_size(group)
        self.layout = layout if isinstance(layout, Layout) else Layout.from_cu_seqlens(layout)
        self.sizes = tuple(_divide(tokens, ranks) if isinstance(tokens, int) else tokens)
        if len(self.sizes) != ranks or min(self.sizes) < 0:
            raise ValueError(f"tokens must be a total, or a count for each of {ranks} ranks")
        self.group, self.rank = group, dist.get_rank(group)

    def shard(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """This rank's tokens, out of a tensor that has the whole pack along `dim`."""
        if tensor.shape[dim] != sum(self.sizes):
            raise ValueError(
                f"the pack has {sum(self.sizes)} tokens, but dimension {dim} has "
                f"{tensor.shape[dim]}"
            )
        return tensor.narrow(dim, sum(self.sizes[: self.rank]), self.sizes[self.rank])

    def to(self, device: torch.device | str | int) -> SplitLayout:
        return SplitLayout(self.layout.to(device), self.sizes, self.group)


def attention(q: Tensor, k: Tensor, v: Tensor, split: SplitLayout, **options: Any) -> Any:
    """`packattn.attention` for this rank's tokens of a split pack. Every rank must call it.

    `q`, `k` and `v` are `[this rank's tokens, heads, head_dim]`. Heads need not divide evenly among
    the ranks, and KV heads are repeated if there are too few. `sinks` and `alibi_slopes` cover all
    heads; as for any parameter, the ranks' gradients for them add up to the whole.
    """
    check_rank({"q": q, "k": k, "v": v}, 3, "[tokens, heads, head_dim]")
    _check(q, k, v, split, options)
    q, k, v = apply_autocast(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")

    # Each GQA group, a KV head and its query heads, is sent as one wide head.
    groups = _count_groups(q.shape[1], k.shape[1], len(split.sizes))
    group_size, groups_by_rank = q.shape[1] // groups, _divide(groups, len(split.sizes))
    k, v = (x.repeat_interleave(groups // x.shape[1], dim=1) for x in (k, v))
    parts = q.unflatten(1, (groups, group_size)).flatten(2), k, v
    whole = _shard_by_heads(torch.cat(parts, dim=2), split, groups_by_rank)
    q, k, v = whole.split([part.shape[2] for part in parts], dim=2)

    heads = [count * group_size for count in groups_by_rank]
    for name in ("sinks", "alibi_slopes"):
        if options.get(name) is not None:
            options[name] = options[name].narrow(-1, sum(heads[: split.rank]), heads[split.rank])
    result = api.attention(
        q.unflatten(2, (group_size, -1)).flatten(1, 2), k, v, split.layout, **options
    )

    if not options.get("return_lse"):
        return _shard_by_tokens(result, split, heads)
    out, lse = result  # sent together, so that ranks cannot order their backward passes differently
    both = _shard_by_tokens(torch.cat([out, lse.T[..., None]], dim=2), split, heads)
    return both[..., :-1].to(out.dtype), both[..., -1].T.to(lse.dtype)


def split_batch(batch: Mapping[str, Any], group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """This rank's part of a `Collator` batch for a causal model. Give each rank the same batch.

    The result has `input_ids`, `position_ids` and `shift_labels` of `[1, this rank's tokens]`, and
    a `SplitLayout` as `layout`. Labels are shifted before they are split, so none is lost at a cut.
    `StepLoss` takes the result, and so does a transformers model that uses packattn.
    """
    needed = ("input_ids", "position_ids", "labels", "seq_idx", "cu_seq_lens_q")
    known = (*needed, "token_type_ids", "cu_seq_lens_k", "max_length_q", "max_length_k")
    if missing := [key for key in needed if key not in batch]:
        raise ValueError(f"split_batch takes a batch from Collator, but this lacks {missing}")
    if unknown := [key for key in batch if key not in known]:
        raise ValueError(f"split_batch cannot tell how to split {unknown}")
    if batch["labels"].shape != batch["input_ids"].shape:
        raise ValueError("split_batch needs a label for each token, not for each document")

    columns = {key: batch[key] for key in (*needed[:2], "token_type_ids") if key in batch}
    columns["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
    targets = columns["shift_labels"] != IGNORE
    columns["targets_in_document"] = targets_in_document(targets, batch["seq_idx"])
    spare = max(dist.get_world_size(group) - targets.numel(), 0)  # models cannot run on no tokens
    split = SplitLayout(batch["cu_seq_lens_q"], targets.numel() + spare, group)
    part: dict[str, Any] = {"layout": split}
    for key, values in columns.items():
        padded = F.pad(values.flatten(), (0, spare), value=IGNORE if key == "shift_labels" else 0)
        part[key] = split.shard(padded)[None]
    return part


def _check(q: Tensor, k: Tensor, v: Tensor, split: SplitLayout, options: dict[str, Any]) -> None:
    if not isinstance(split, SplitLayout):
        raise TypeError(f"split must be a SplitLayout, got {type(split).__name__}")
    if options.get("cu_seqlens_k") is not None:
        raise ValueError("cu_seqlens_k is not supported for a split pack")
    tokens, heads = split.sizes[split.rank], q.shape[1]
    if not len(q) == len(k) == len(v) == tokens:
        raise ValueError(
            f"rank {split.rank} holds {tokens} of the pack's tokens, but q, k and v have "
            f"{len(q)}, {len(k)} and {len(v)}"
        )
    if k.shape[1] != v.shape[1] or heads % max(k.shape[1], 1) or not k.shape[1]:
        raise ValueError(
            f"k and v must have the same heads, which divide q's {heads}; "
            f"got {k.shape[1]} and {v.shape[1]}"
        )
    if heads < len(split.sizes):
        raise ValueError(f"{heads} heads cannot be divided among {len(split.sizes)} ranks")
    for name in ("sinks", "alibi_slopes"):
        if options.get(name) is not None and options[name].shape[-1:] != (heads,):
            raise ValueError(
                f"{name} must cover all {heads} heads, got {list(options[name].shape)}"
            )


def _divide(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _count_groups(heads: int, kv_heads: int, ranks: int) -> int:
    """The fewest KV heads, repeats included, that minimise the query heads of the busiest rank."""
    options = [n for n in range(kv_heads, heads + 1, kv_heads) if heads % n == 0 and n >= ranks]
    return min(options, key=lambda groups: -(-groups // ranks) * (heads // groups))


class _AllToAll(torch.autograd.Function):
    """Between `[own tokens, all heads, width]` and `[all tokens, own heads, width]`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, split: SplitLayout, heads: list[int], to_heads: bool
    ) -> Tensor:
        ctx.reverse = split, heads, not to_heads
        width, tokens, own = x.shape[2], split.sizes[split.rank], heads[split.rank]
        by_heads = [tokens * count * width for count in heads]
        by_tokens = [count * own * width for count in split.sizes]
        if to_heads:
            sent = x.new_empty(sum(by_heads))
            for block, part in zip(sent.split(by_heads), x.split(heads, dim=1), strict=True):
                block.view(part.shape).copy_(part)
            result = x.new_empty(sum(split.sizes), own, width)
            dist.all_to_all_single(result.view(-1), sent, by_tokens, by_heads, split.group)
            return result
        received = x.new_empty(sum(by_heads))
        dist.all_to_all_single(received, x.contiguous().view(-1), by_heads, by_tokens, split.group)
        blocks = zip(received.split(by_heads), heads, strict=True)
        return torch.cat([block.view(tokens, count, width) for block, count in blocks], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.reverse), None, None, None


_all_to_all: Callable[[Tensor, SplitLayout, list[int], bool], Tensor] = _AllToAll.apply


def _shard_by_heads(x: Tensor, split: SplitLayout, heads: list[int]) -> Tensor:
    return _all_to_all(x, split, heads, True)


def _shard_by_tokens(x: Tensor, split: SplitLayout, heads: list[int]) -> Tensor:
    return _all_to_all(x, split, heads, False)
