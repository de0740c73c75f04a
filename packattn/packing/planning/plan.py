"""What every planner takes and gives. Planners see how many documents have each length, no more."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

Histogram: TypeAlias = dict[int, int]  # length -> documents, with no count of 0
Pattern: TypeAlias = tuple[tuple[int, int], ...]  # one pack, as (length, documents) pairs
Plan: TypeAlias = list[tuple[Pattern, int]]  # each pattern, and how many packs follow it


class Limits(NamedTuple):
    """The most that one pack may hold."""

    tokens: int
    documents: int


class Budget:
    """Counts work, never time, so that a slow machine stops where a fast one does.

    A unit is about a nanosecond on a server core.
    """

    def __init__(self, units: int) -> None:
        self.left = units

    def spend(self, units: int) -> bool:
        """Whether the work was affordable. If not, nothing is spent."""
        if units > self.left:
            return False
        self.left -= units
        return True


def count_packs(plan: Plan) -> int:
    return sum(packs for _, packs in plan)


def count_tokens(pattern: Iterable[tuple[int, int]]) -> int:
    return sum(length * documents for length, documents in pattern)


def pattern_of(lengths: Iterable[int]) -> Pattern:
    return tuple(sorted(Counter(lengths).items(), reverse=True))


def realise(wanted: Plan, histogram: Histogram, *, substitute: bool) -> tuple[Plan, Histogram]:
    """Fill a plan that may ask for documents that do not exist. Also returns those left over.

    With `substitute`, a place takes the longest document left that fits it. Without, it takes one
    of its own length or stays empty.
    """
    left = dict(histogram)
    lengths = sorted(left)
    plan: Plan = []
    for pattern, packs in wanted:
        while packs:
            taken: Counter[int] = Counter()
            for size, places in pattern:
                for index in reversed(range(bisect_right(lengths, size))):
                    length = lengths[index]
                    if not places or (length != size and not substitute):
                        break
                    if documents := min(places, left[length] - taken[length]):
                        taken[length] += documents
                        places -= documents
            if not taken:
                break
            repeats = min(packs, *(left[length] // each for length, each in taken.items()))
            plan.append((tuple(taken.items()), repeats))
            packs -= repeats
            for length, each in taken.items():
                left[length] -= each * repeats
                if not left[length]:
                    del left[length]
                    lengths.remove(length)
    return plan, left
