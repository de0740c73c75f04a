"""Packs filled to the last token, by subset sum on a bit set."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter

from packattn.packing.planning.greedy import best_fit
from packattn.packing.planning.plan import Budget, Histogram, Limits, Plan


def fill_exactly(histogram: Histogram, limits: Limits, budget: Budget) -> Plan:
    """Start each pack with the longest document left, and fill as much of the rest as can be.

    What remains when the budget ends goes by best fit.
    """
    left, lengths = dict(histogram), sorted(histogram)
    plan: Plan = []
    while lengths and (taken := _fullest(left, lengths, limits, budget)):
        repeats = min(left[length] // each for length, each in taken.items())
        plan.append((tuple(taken.items()), repeats))
        for length, each in taken.items():
            left[length] -= each * repeats
            if not left[length]:
                del left[length], lengths[bisect_left(lengths, length)]
    return best_fit(left, limits, plan)


def _fullest(
    left: Histogram, lengths: list[int], limits: Limits, budget: Budget
) -> Counter[int] | None:
    """Longer documents are tried first, which saves the short ones for closing later gaps."""
    first = lengths[-1]
    room = limits.tokens - first
    cost = 600 + room // 4  # of one shift, and of keeping its result
    if not budget.spend(10 * cost):
        return None
    within = (2 << room) - 1
    sums = 1  # bit `s` is set if some of the documents tried so far add up to `s`
    steps: list[tuple[int, int, int]] = []  # length, documents, and `sums` without them
    for index in reversed(range(bisect_right(lengths, room))):
        length = lengths[index]
        spare, documents = min(left[length] - (length == first), room // length), 1
        while spare and not sums >> room:  # 1, 2, 4... documents at a time make every count
            if not budget.spend(cost) or len(steps) * room > 2**30:
                return None
            steps.append((length, documents, sums))
            sums |= (sums << length * documents) & within
            spare -= documents
            documents = min(2 * documents, spare)
        if sums >> room:
            break

    taken = Counter({first: 1})
    target, places = sums.bit_length() - 1, limits.documents - 1
    chosen = []
    for length, documents, without in reversed(steps):
        if not without >> target & 1:
            target -= length * documents
            chosen.append((length, documents))
    for length, documents in reversed(chosen):  # if places run out, the shortest stay behind
        taken[length] += min(documents, places)
        places -= min(documents, places)
    return +taken
