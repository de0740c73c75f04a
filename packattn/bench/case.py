"""One problem to time, and the fewest FLOPs and bytes that solve it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from packattn.backend_checks.config import Inputs
from packattn.bench.forest import Forest
from packattn.layout import Boundaries, Layout


class Cost(NamedTuple):
    flops: int
    bytes: int


@dataclass(frozen=True)
class Case:
    """One pack of documents or trees at one shape. `workload` names where its lengths came from."""

    workload: str
    lengths: tuple[int, ...]
    _: KW_ONLY
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    causal: bool = True
    model: str | None = None  # that the shape was taken from
    parents: tuple[int, ...] | None = None  # with these, `lengths` are the segments of trees

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"the heads must be a multiple of the KV heads, got {self.heads} and "
                f"{self.kv_heads}"
            )
        if self.has_trees and not self.causal:
            raise ValueError(f"{self.workload} is a pack of trees, which is timed only as causal")

    @property
    def has_trees(self) -> bool:
        return self.parents is not None

    @property
    def forest(self) -> Forest:
        """Plain documents are roots."""
        return Forest(self.lengths, self.parents or (-1,) * len(self.lengths))

    def with_documents(self, lengths: Iterable[int]) -> Case:
        """The same shape, on plain documents."""
        return replace(self, lengths=tuple(lengths), parents=None)

    def layout(self) -> Layout:
        if self.parents is None:
            return Layout.from_lengths(self.lengths).to(self.device)
        return Layout.from_tree(self.lengths, self.parents).to(self.device)

    def boundaries(self) -> Boundaries:
        """Bare offsets, where they say enough."""
        return self.layout() if self.has_trees else self.offsets

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    @property
    def tokens(self) -> int:
        return self.offsets[-1]

    @property
    def gqa(self) -> bool:
        return self.heads != self.kv_heads

    def pairs_in(self, length: int) -> int:
        """How many keys the queries of one document see, in all."""
        return length * (length + 1) // 2 if self.causal else length * length

    @cached_property
    def visible_pairs(self) -> int:
        paths = zip(self.lengths, self.forest.path_lengths(), strict=True)
        return sum(self.pairs_in(own) + own * (path - own) for own, path in paths)

    @property
    def forward_cost(self) -> Cost:
        """Two GEMMs over the visible pairs. Reads q, k and v and writes the output, once each."""
        vectors = 2 * (self.heads + self.kv_heads) * self.tokens
        return Cost(
            4 * self.visible_pairs * self.heads * self.head_dim,
            vectors * self.head_dim * self.dtype.itemsize,
        )

    @property
    def backward_cost(self) -> Cost:
        """Five GEMMs. Moves the forward's four tensors and a gradient for each."""
        return Cost(self.forward_cost.flops * 5 // 2, self.forward_cost.bytes * 2)

    def inputs(self) -> Inputs:
        """Drawn on the device, which is much faster than the CPU for a pack of this size."""
        return Inputs.draw(
            torch.Generator(self.device).manual_seed(0),
            self.dtype,
            q=(self.tokens, self.heads, self.head_dim),
            v=(self.tokens, self.kv_heads, self.head_dim),
        )

    def summary(self) -> dict[str, Any]:
        """For a result file, whose keys are fixed: `head_size` is the head dim."""
        paths = self.forest.repeated_lengths()
        sharing = {
            "segments": len(self.lengths),
            "paths": len(paths),
            "repeated_tokens": sum(paths),
        }
        return {
            "workload": self.workload,
            "tokens": self.tokens,
            "documents": self.forest.parents.count(-1),
            "longest": max(paths),
            "visible_pairs": self.visible_pairs,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_size": self.head_dim,
            "dtype": str(self.dtype).removeprefix("torch."),
            "causal": self.causal,
            **({"model": self.model} if self.model else {}),
            **(sharing if self.has_trees else {}),
        }
