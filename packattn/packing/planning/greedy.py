"""Best fit and worst fit, longest document first, moving whole groups of identical packs at once.

These are LPFHP and SPFHP of Krell et al. 2021 (arXiv 2107.02027).
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import NamedTuple

from packattn.packing.planning.plan import Budget, Histogram, Limits, Pattern, Plan, count_tokens

_STEP_WORK = 5_000


class _Contents(NamedTuple):
    """A pack's documents as a linked list, so that adding to a long pack copies nothing."""

    added: Pattern
    earlier: _Contents | None
    room: int
    places: int

    def plus(self, length: int, documents: int) -> _Contents:
        room, places = self.room - length * documents, self.places - documents
        return _Contents(((length, documents),), self, room, places)

    def fits(self, length: int) -> int:
        return min(self.room // length, self.places) if length else self.places

    def pattern(self) -> Pattern:
        pairs: list[tuple[int, int]] = []
        link: _Contents | None = self
        while link is not None:
            pairs += reversed(link.added)
            link = link.earlier
        return tuple(reversed(pairs))


class _Bins:
    """Groups of identical packs, by the room left in them. Ties go to the newest group."""

    def __init__(self) -> None:
        self.rooms: list[int] = []  # sorted
        self._open: dict[int, list[tuple[_Contents, int]]] = {}
        self._closed: list[tuple[_Contents, int]] = []

    def put(self, contents: _Contents, packs: int) -> None:
        if not packs:
            return
        if not contents.places:
            self._closed.append((contents, packs))
            return
        if contents.room not in self._open:
            insort(self.rooms, contents.room)
        self._open.setdefault(contents.room, []).append((contents, packs))

    def take(self, index: int) -> tuple[_Contents, int]:
        """A group whose room is `rooms[index]`."""
        stack = self._open[self.rooms[index]]
        if len(stack) == 1:
            del self._open[self.rooms.pop(index)]
        return stack.pop()

    def plan(self) -> Plan:
        groups = self._closed + [group for stack in self._open.values() for group in stack]
        return [(contents.pattern(), packs) for contents, packs in groups if contents.added]


def best_fit(histogram: Histogram, limits: Limits, started: Plan | None = None) -> Plan:
    """Each document goes to the fullest pack that has room for it, those of `started` included."""
    bins, empty = _Bins(), _Contents((), None, *limits)
    for pattern, packs in started or ():
        places = limits.documents - sum(documents for _, documents in pattern)
        bins.put(_Contents(pattern, None, limits.tokens - count_tokens(pattern), places), packs)
    for length, left in sorted(histogram.items(), reverse=True):
        while left:
            index = bisect_left(bins.rooms, length)
            contents, packs = bins.take(index) if index < len(bins.rooms) else (empty, left)
            # A pack that takes one stays the fullest, so it takes all that it can.
            each = min(contents.fits(length), left)
            filled = min(packs, left // each)
            if contents is not empty:
                bins.put(contents, packs - filled)
            bins.put(contents.plus(length, each), filled)
            left -= filled * each
    return bins.plan()


def worst_fit(
    histogram: Histogram, limits: Limits, opened: int = 0, budget: Budget | None = None
) -> Plan:
    """Each document goes to the emptiest pack. Those that fit nowhere each start their own.

    With `opened` empty packs to begin with, long documents spread out and short ones join them.
    What remains when the budget ends goes by best fit.
    """
    bins, empty = _Bins(), _Contents((), None, *limits)
    bins.put(empty, opened)
    waiting = sorted(histogram.items())
    while waiting:
        length, left = waiting.pop()
        while left and bins.rooms and bins.rooms[-1] >= length:
            if budget is not None and not budget.spend(_STEP_WORK):
                return best_fit(dict([*waiting, (length, left)]), limits, bins.plan())
            contents, packs = bins.take(-1)
            filled = min(packs, left)
            bins.put(contents, packs - filled)
            bins.put(contents.plus(length, 1), filled)
            left -= filled
        bins.put(empty.plus(length, 1), left)
    return bins.plan()
