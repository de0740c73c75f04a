"""The fewest packs that a fixed amount of work can find.

Best fit runs first, so nothing worse is ever returned. Each later method runs only while the best
plan so far is above the proved bound.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from packattn.packing.planning.bounds import counting_bound, divide_up
from packattn.packing.planning.greedy import best_fit, worst_fit
from packattn.packing.planning.plan import (
    Budget,
    Histogram,
    Limits,
    Plan,
    count_packs,
    realise,
)
from packattn.packing.planning.subset_sum import fill_exactly

_SUBSET_SUM_WORK = 1_000_000_000
_SPREADING_WORK = 5_000_000_000
_PROGRAM_WORK = 5_000_000_000
_MOST_LENGTHS = 1024  # the linear program has a row for each length
_MOST_TOKENS = 16_384  # and its knapsack a cell for each token
_COARSE_CAPACITY = 512


def best(histogram: Histogram, limits: Limits) -> tuple[Plan, int]:
    """A plan, and a proved lower bound on the packs of any plan."""
    search = _Search(histogram, limits)
    for plan in search.candidates():
        if count_packs(plan) < count_packs(search.plan):
            search.plan = plan
        if search.gap == 0:
            break
    return search.plan, search.bound


class _Search:
    def __init__(self, histogram: Histogram, limits: Limits) -> None:
        self._histogram, self._limits = histogram, limits
        self.plan = best_fit(histogram, limits)
        self.bound = counting_bound(histogram, limits)

    @property
    def gap(self) -> int:
        return count_packs(self.plan) - self.bound

    def candidates(self) -> Iterator[Plan]:
        yield self.plan
        if any(sum(n for _, n in pattern) == self._limits.documents for pattern, _ in self.plan):
            # Best fit leaves the shortest documents for last, where they run out of places.
            budget = Budget(_SPREADING_WORK)
            for quarters in range(3):
                opened = self.bound + self.gap * quarters // 4
                yield worst_fit(self._histogram, self._limits, opened, budget)
        yield fill_exactly(self._histogram, self._limits, Budget(_SUBSET_SUM_WORK))
        if len(self._histogram) <= _MOST_LENGTHS and self._limits.tokens <= _MOST_TOKENS:
            yield from self._roundings(unit=1)
            return
        # Lengths rounded up to a coarser unit lose about half of one each, which has to pay.
        unit = divide_up(self._limits.tokens, _COARSE_CAPACITY)
        if self.gap * self._limits.tokens > sum(self._histogram.values()) * unit // 2:
            yield from self._roundings(unit)

    def _roundings(self, unit: int) -> Iterator[Plan]:
        """Solve the program, keep its whole packs, finish by heuristics; repeat on the rest."""
        from packattn.packing.planning.cutting_stock import CuttingStock

        limits = Limits(self._limits.tokens // unit, self._limits.documents)

        def in_units(histogram: Histogram) -> Histogram:
            coarse: Counter[int] = Counter()
            for length, documents in histogram.items():
                coarse[min(divide_up(length, unit), limits.tokens)] += documents
            return dict(coarse)

        budget = Budget(_PROGRAM_WORK)
        left, coarse = self._histogram, in_units(self._histogram)
        program = CuttingStock(coarse, limits, budget)
        starts = best_fit(coarse, limits) + worst_fit(coarse, limits, self.bound, Budget(10**8))
        program.add(pattern for pattern, _ in starts)
        kept: Plan = []
        while left:
            counts, bound = program.solve(in_units(left))
            if unit == 1 and not kept:
                self.bound = max(self.bound, bound)
            if not counts or count_packs(kept) + bound >= count_packs(self.plan):
                return
            whole = [(pattern, int(n + 1e-6)) for pattern, n in counts if n + 1e-6 >= 1]
            whole = whole or [(max(counts, key=lambda pair: pair[1])[0], 1)]
            wanted = [(tuple((size * unit, n) for size, n in p), packs) for p, packs in whole]
            more, left = realise(wanted, left, substitute=True)
            if not more or not budget.spend(30_000 * (len(kept) + len(more) + len(left))):
                yield best_fit(left, self._limits, kept + more)
                return
            kept += more
            yield best_fit(left, self._limits, kept)
            yield kept + fill_exactly(left, self._limits, budget)
