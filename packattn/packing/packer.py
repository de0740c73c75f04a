"""`pack`: plan on the histogram of lengths, then deal the documents out to the plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from packattn.packing.packs import Packs
from packattn.packing.pieces import (
    Integers,
    Lengths,
    Overlong,
    as_lengths,
    check_choice,
    check_integer,
    check_limits,
    cut,
)
from packattn.packing.planning import least_squares
from packattn.packing.planning.best import best
from packattn.packing.planning.bounds import counting_bound
from packattn.packing.planning.greedy import best_fit, worst_fit
from packattn.packing.planning.plan import Histogram, Limits, Plan

Algorithm: TypeAlias = Literal["best", "lpfhp", "spfhp", "nnlshp", "sequential"]

_CHUNK = 1 << 20
_PLANNERS: dict[str, Callable[[Histogram, Limits], Plan]] = {
    "lpfhp": best_fit,
    "spfhp": worst_fit,
    "nnlshp": least_squares.least_squares,
}


def pack(
    lengths: Lengths,
    capacity: int,
    *,
    algorithm: Algorithm = "best",
    max_documents: int | None = None,
    overlong: Overlong = "error",
    seed: int = 0,
) -> Packs:
    """Group documents into as few packs of `capacity` tokens as the algorithm can.

    The same arguments give the same packs on every rank, however fast or busy it is.

    Args:
        lengths: Tokens in each document, as a list, array or tensor. A length may be 0.
        capacity: The most tokens in one pack.
        algorithm: "best" is never worse than best-fit decreasing, and often provably optimal.
            "lpfhp" (which is best-fit decreasing), "spfhp" and "nnlshp" are those of Krell et al.
            2021. "sequential" keeps the documents in order.
        max_documents: The most documents in one pack.
        overlong: What to do with a document longer than the capacity: raise an "error", "drop" it,
            "truncate" its end, or "split" it into full packs and a remainder.
        seed: Shuffles the packs, and the documents of equal length among them. It changes neither
            the number of packs nor anything that "sequential" does.
    """
    seed = check_integer(seed, "seed", least=0)
    return Packer(lengths, capacity, algorithm, max_documents, overlong).deal(seed)


class Packer:
    """Plans once, and deals any number of shuffles."""

    def __init__(
        self,
        lengths: Lengths,
        capacity: int,
        algorithm: Algorithm,
        max_documents: int | None,
        overlong: Overlong,
    ) -> None:
        capacity, max_documents = check_limits(capacity, max_documents)
        check_algorithm(algorithm, capacity, max_documents)
        pieces = cut(as_lengths(lengths), capacity, overlong)
        # This copies, so the caller's array may change. NumPy sorts 16-bit keys in linear time.
        narrow = np.int16 if pieces.lengths.max(initial=0) < 2**15 else np.int32
        self._pieces = pieces._replace(lengths=pieces.lengths.astype(narrow))
        self._index: Any = np.int32 if len(pieces.lengths) < 2**31 else np.int64
        self._histogram = _histogram(self._pieces.lengths)
        self._limits = Limits(capacity, max_documents or max(len(pieces.lengths), 1))
        self._bound = counting_bound(self._histogram, self._limits)
        self._plan = None if algorithm == "sequential" else self._make_plan(algorithm)

    def deal(self, *seed: int) -> Packs:
        if self._plan is None:
            members = np.arange(len(self._pieces.lengths), dtype=self._index)
            offsets = np.array(next_fit(self._pieces.lengths, self._limits), dtype=self._index)
            order = np.arange(len(offsets) - 1, dtype=self._index)
        else:
            generator = np.random.default_rng(seed)
            members, offsets = self._follow(self._plan, generator)
            order = np.arange(len(offsets) - 1)
            generator.shuffle(order)
        return Packs(self._pieces, members, offsets, order, self._limits.tokens, self._bound)

    def _make_plan(self, algorithm: Algorithm) -> Plan:
        histogram = dict(self._histogram)
        empty = histogram.pop(0, 0)
        if algorithm == "best":
            plan, bound = best(histogram, self._limits)
            self._bound = max(self._bound, bound)
        else:
            plan = _PLANNERS[algorithm](histogram, self._limits) if histogram else []
        return best_fit({0: empty}, self._limits, plan) if empty else plan

    def _follow(self, plan: Plan, generator: np.random.Generator) -> tuple[Integers, Integers]:
        """The pieces of each pack end to end, and where each pack starts."""
        by_length = np.argsort(self._pieces.lengths, kind="stable")
        cursor, start = {}, 0
        for length, count in self._histogram.items():
            generator.shuffle(by_length[start : start + count])
            cursor[length] = start
            start += count

        members = np.empty(len(by_length), dtype=self._index)
        widths = [sum(documents for _, documents in pattern) for pattern, _ in plan]
        start = 0
        for (pattern, packs), width in zip(plan, widths, strict=True):
            block, column = members[start : start + packs * width].reshape(packs, width), 0
            for length, documents in pattern:
                dealt = by_length[cursor[length] : cursor[length] + packs * documents]
                block[:, column : column + documents] = dealt.reshape(packs, documents)
                cursor[length] += packs * documents
                column += documents
            start += packs * width
        sizes = np.repeat(np.array([0, *widths], self._index), [1, *(packs for _, packs in plan)])
        return members, np.cumsum(sizes, out=sizes)


def check_algorithm(algorithm: Algorithm, capacity: int, max_documents: int | None) -> None:
    check_choice(algorithm, "algorithm", get_args(Algorithm))
    if algorithm != "nnlshp":
        return
    if capacity > least_squares.MAX_CAPACITY:
        raise ValueError(
            f"'nnlshp' lists every full pack, so it takes a capacity of at most "
            f"{least_squares.MAX_CAPACITY}; got {capacity}. Use 'best'"
        )
    if (max_documents or 0) > least_squares.MAX_DOCUMENTS:
        raise ValueError(
            f"'nnlshp' puts at most {least_squares.MAX_DOCUMENTS} documents in a pack; "
            f"got max_documents={max_documents}. Use 'best'"
        )


def next_fit(lengths: Integers, limits: Limits) -> list[int]:
    """The first document of each pack, then their number. No packing in order has fewer packs."""
    starts, room, places = [], 0, 0
    for first in range(0, len(lengths), _CHUNK):
        for index, length in enumerate(lengths[first : first + _CHUNK].tolist(), first):
            if length > room or not places:
                starts.append(index)
                room, places = limits
            room -= length
            places -= 1
    return [*starts, len(lengths)]


def _histogram(lengths: Integers) -> Histogram:
    """In order of length."""
    if lengths.max(initial=0) > max(len(lengths), 2**15):
        values, counts = np.unique(lengths, return_counts=True)
    else:
        counts = np.bincount(lengths)
        values = np.flatnonzero(counts)
        counts = counts[values]
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
