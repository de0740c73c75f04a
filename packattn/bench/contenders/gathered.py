"""A tree as one varlen call on gathered keys, which is how TRL's `AsyncGRPOTrainer` runs one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender, CrossAttention


class Gathered(Contender):
    """Each segment attends to a copy of the K and V on its path.

    The causal mask ends at the last key, so a query sees all of its ancestors. Every layer makes
    the copies and sums their gradients, so both are timed. The index is part of the set-up.
    """

    takes = ("trees",)

    def __init__(self, case: Case, make: Callable[[Case], CrossAttention]) -> None:
        super().__init__(case)
        self.inner = make(case.with_documents(case.lengths))

    def set_up(self) -> tuple[Any, Any]:
        forest = self.case.forest
        index = forest.path_tokens(range(len(forest.lengths)), self.case.device)
        return index, self.inner.set_up(forest.path_lengths())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: tuple[Any, Any]) -> Tensor:
        index, boundaries = shared
        return self.inner.attend(q, self.gather(k, index), self.gather(v, index), boundaries)

    def gather(self, x: Tensor, index: Any) -> Tensor:
        return x.index_select(0, index)

    def extra_bytes(self) -> int:
        """The copies of K and V, and their gradients."""
        case = self.case
        keys = sum(case.forest.path_lengths())
        return 4 * keys * case.kv_heads * case.head_dim * case.dtype.itemsize


class GatheredFp32(Gathered):
    """The same, with a backward that sums each token's copies in float32.

    On a GPU the backward of `index_select` adds atomically in the dtype of K, with a rounding for
    each copy. In 16 bits that can fail the accuracy check, which would leave this form untimed.
    """

    def set_up(self) -> tuple[Any, Any]:
        index, boundaries = super().set_up()
        sources, copies = index.sort(stable=True)
        starts = torch.searchsorted(sources, torch.arange(self.case.tokens, device=index.device))
        return (index, copies, starts), boundaries

    def gather(self, x: Tensor, index: Any) -> Tensor:
        gathered: Tensor = _Gather.apply(x, *index)  # type: ignore[no-untyped-call]
        return gathered


class _Gather(torch.autograd.Function):
    """The rows that copy token `t` are listed in `copies`, from `starts[t]` on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, copies: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(copies, starts)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None, None]:
        """`embedding_bag` reads each row once, with no atomics and no buffer in float32."""
        copies, starts = ctx.saved_tensors
        sums = F.embedding_bag(copies, d_rows.flatten(1), starts, mode="sum")
        return sums.view(-1, *d_rows.shape[1:]), None, None, None
