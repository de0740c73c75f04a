"""The result of packing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from packattn.packing.pieces import Integers, Pieces


class Packs(Sequence[list[int]]):
    """Which documents share each pack, as `pack` returns it. `packs[i]` lists their indices.

    Attributes:
        capacity: The most tokens in one pack.
        tokens: How many tokens were placed.
        lower_bound: No packing of the same spans, within the same limits, has fewer packs.
        overlong_documents: How many documents were longer than the capacity.
        lost_documents: How many documents are in no pack.
        lost_tokens: How many tokens are in no pack, whether dropped or truncated.
    """

    def __init__(
        self,
        pieces: Pieces,
        members: Integers,
        offsets: Integers,
        order: Integers,
        capacity: int,
        lower_bound: int,
    ) -> None:
        # Pack `i` is the pieces `members[offsets[j] : offsets[j + 1]]`, where `j = order[i]`.
        self._pieces, self._members, self._offsets, self._order = pieces, members, offsets, order
        self.capacity = capacity
        self.tokens = int(pieces.lengths.sum(dtype=np.int64))
        self.lower_bound = lower_bound
        self.overlong_documents = pieces.overlong_documents
        self.lost_documents = pieces.lost_documents
        self.lost_tokens = pieces.lost_tokens

    @property
    def efficiency(self) -> float:
        """The share of the packs' room that holds tokens. With no packs, it is 1."""
        return self.tokens / (len(self) * self.capacity) if len(self) else 1.0

    @property
    def packing_factor(self) -> float:
        """Documents to a pack, on average. Each part of a split document counts as one."""
        return len(self._members) / len(self) if len(self) else 1.0

    def spans(self, index: int) -> list[tuple[int, int, int]]:
        """`(document, start, stop)` for each document in a pack: which of its tokens are there."""
        members = self._members_of(index)
        lengths, documents, starts = self._pieces[:3]
        first = np.zeros_like(members) if starts is None else starts[members]
        owners = members if documents is None else documents[members]
        last = first + lengths[members]
        return list(zip(owners.tolist(), first.tolist(), last.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self._order)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        members, documents = self._members_of(index), self._pieces.documents
        return (members if documents is None else documents[members]).tolist()

    def __repr__(self) -> str:
        lost = f", {self.lost_tokens:,} tokens lost" if self.lost_tokens else ""
        return (
            f"Packs({len(self):,} of {self.capacity:,} tokens, {self.efficiency:.2%} full, "
            f"at least {self.lower_bound:,} needed{lost})"
        )

    def _members_of(self, index: int) -> Integers:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there are {len(self)} packs, so none has index {index}")
        stored = self._order[index]
        return self._members[self._offsets[stored] : self._offsets[stored + 1]]

    def _sums(self, power: int) -> NDArray[np.int64]:
        """For each pack, the sum of its lengths to this power."""
        terms = self._pieces.lengths[self._members].astype(np.int64) ** power
        return np.add.reduceat(terms, self._offsets[:-1])[self._order]
