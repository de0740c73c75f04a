"""A tree without sharing: each path from a root to a leaf is a document of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender


class Repetition:
    """Moves `[tokens, heads, head_dim]` tensors between a case of trees and its repeated form."""

    def __init__(self, trees: Case) -> None:
        self.trees = trees
        self.documents = trees.with_documents(trees.forest.repeated_lengths())

    def repeat(self, x: Tensor) -> Tensor:
        return x[self._source]

    def place_once(self, d_out: Tensor) -> Tensor:
        """A token's row goes to its first copy, and the others get 0, so that it counts once."""
        row = torch.arange(len(self._source), device=d_out.device)
        first = row.new_empty(self.trees.tokens)
        first.scatter_reduce_(0, self._source, row, "amin", include_self=False)
        return d_out.new_zeros(len(row), *d_out.shape[1:]).index_copy_(0, first, d_out)

    def sum_copies(self, x: Tensor) -> Tensor:
        """In float32, as the gradient of a weight would sum them."""
        sums = x.new_zeros(self.trees.tokens, *x.shape[1:], dtype=torch.float32)
        return sums.index_add_(0, self._source, x.float())

    def average_copies(self, x: Tensor) -> Tensor:
        return self.sum_copies(x) / self._source.bincount()[:, None, None]

    @cached_property
    def _source(self) -> Tensor:
        """The token of the trees that each repeated token is a copy of."""
        forest = self.trees.forest
        return forest.path_tokens(forest.leaves(), self.trees.device)


class Repeated(Contender):
    """Another contender, on the repeated form. A model would hand it the copies ready made."""

    takes = ("trees",)

    def __init__(self, case: Case, make: Callable[[Case], Contender]) -> None:
        super().__init__(case)
        self.repetition = Repetition(case)
        self.inner = make(self.repetition.documents)

    def set_up(self) -> Any:
        return self.inner.set_up()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Any) -> Tensor:
        return self.inner.attend(q, k, v, shared)

    def arrange(self, x: Tensor) -> Tensor:
        return self.inner.arrange(self.repetition.repeat(x))

    def arrange_once(self, d_out: Tensor) -> Tensor:
        return self.inner.arrange(self.repetition.place_once(d_out))

    def restore(self, x: Tensor) -> Tensor:
        return self.repetition.average_copies(self.inner.restore(x))

    def restore_gradient(self, x: Tensor) -> Tensor:
        return self.repetition.sum_copies(self.inner.restore(x))

    def pairs(self) -> int:
        return self.inner.pairs()

    def extra_bytes(self) -> int:
        copies = self.inner.case.backward_cost.bytes - self.case.backward_cost.bytes
        return copies + self.inner.extra_bytes()
