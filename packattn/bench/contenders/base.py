"""The interface of a contender: an implementation of attention that the benchmark times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from packattn.bench.case import Case


class Unavailable(Exception):
    """The contender cannot run this case here. The message says why."""


class Contender(ABC):
    """One way to attend within documents, for one case. Making one may raise `Unavailable`."""

    takes: ClassVar[tuple[Literal["documents", "trees"], ...]] = ("documents",)

    def __init__(self, case: Case) -> None:
        if case.has_trees and "trees" not in self.takes:
            raise Unavailable("it takes no trees")
        if not case.has_trees and "documents" not in self.takes:
            raise Unavailable("it is for trees")
        self.case = case

    @abstractmethod
    def set_up(self) -> Any:
        """Builds what all layers share, such as `cu_seqlens` or a mask. It is timed separately."""

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Any) -> Tensor:
        """The differentiable call that each layer makes."""

    def arrange(self, x: Tensor) -> Tensor:
        """From `[tokens, heads, head_dim]` to the layout that this contender takes. Not timed."""
        return x

    def restore(self, x: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        return x

    def arrange_once(self, d_out: Tensor) -> Tensor:
        """For the accuracy check. A token that `arrange` copies must have its `d_out` only once."""
        return self.arrange(d_out)

    def restore_gradient(self, x: Tensor) -> Tensor:
        """The gradient of a token that `arrange` copies is the sum over its copies."""
        return self.restore(x)

    def pairs(self) -> int:
        """A lower bound on the scores that it computes for each head, masked ones included."""
        return self.case.visible_pairs

    def extra_bytes(self) -> int:
        """About how much memory it needs for masks, padding or copies."""
        return 0


class CrossAttention(Contender):
    """One whose set-up can give each document more keys than it has queries."""

    @abstractmethod
    def set_up(self, key_lengths: Sequence[int] | None = None) -> Any: ...


class HeadsFirst(Contender):
    """A contender that takes the pack as `[1, heads, tokens, head_dim]`."""

    def arrange(self, x: Tensor) -> Tensor:
        return x[None].transpose(1, 2)

    def restore(self, x: Tensor) -> Tensor:
        return x[0].transpose(0, 1)


def document_of_each_token(case: Case) -> Tensor:
    lengths = torch.tensor(case.lengths, device=case.device)
    return torch.repeat_interleave(lengths, output_size=case.tokens).int()


def tree_mask(case: Case) -> Callable[[Tensor, Tensor], Tensor]:
    """Whether a query sees a key, by their indices. Depth-first order makes this one look-up."""
    stop = case.forest.subtree_stops(case.device)
    return lambda query, key: (key <= query) & (query < stop[key])


def require_gpu(case: Case, oldest: int = 0) -> None:
    """`oldest` is a major compute capability."""
    if case.device.type != "cuda":
        raise Unavailable("it needs a GPU")
    if not torch.version.hip and torch.cuda.get_device_capability(case.device)[0] < oldest:
        raise Unavailable(f"it needs sm_{oldest}0 or later")
