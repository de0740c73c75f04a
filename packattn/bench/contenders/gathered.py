"""A tree as one varlen call on gathered keys, which is how TRL's `AsyncGRPOTrainer` runs one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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

    def set_up(self) -> tuple[Tensor, Any]:
        forest = self.case.forest
        index = forest.path_tokens(range(len(forest.lengths)), self.case.device)
        return index, self.inner.set_up(forest.path_lengths())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: tuple[Tensor, Any]) -> Tensor:
        index, boundaries = shared
        return self.inner.attend(q, k.index_select(0, index), v.index_select(0, index), boundaries)

    def extra_bytes(self) -> int:
        """The copies of K and V, and their gradients."""
        case = self.case
        keys = sum(case.forest.path_lengths())
        return 4 * keys * case.kv_heads * case.head_dim * case.dtype.itemsize
