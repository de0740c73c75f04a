"""The cutting-stock linear program (Gilmore and Gomory 1961), by column generation.

    minimise    the number of packs, summed over patterns
    such that   every length has at least as many places as documents

HiGHS solves it over the patterns found so far. Its dual values put a price on each length, and a
knapsack finds the patterns that are worth more than one pack at those prices. The prices are made
integers first, so the bound that they prove does not rest on the solver's rounding.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import highspy
import numpy as np
from numpy.typing import NDArray

from packattn.packing.planning.bounds import divide_up
from packattn.packing.planning.plan import Budget, Histogram, Limits, Pattern, pattern_of

Integers: TypeAlias = NDArray[np.int64]

_PACK = 1 << 40  # the price of one pack
_GAIN = _PACK >> 26  # less than this over a pack's price is the solver's noise


class CuttingStock:
    def __init__(self, lengths: Iterable[int], limits: Limits, budget: Budget) -> None:
        self._lengths = np.array(sorted(lengths), dtype=np.int64)
        self._row = {int(length): row for row, length in enumerate(self._lengths)}
        self._limits, self._budget = limits, budget
        self._patterns: dict[Pattern, None] = {}  # in the order of their columns
        self._solver = highspy.Highs()
        options = {"output_flag": False, "presolve": "off", "parallel": "off", "solver": "simplex"}
        for name, value in options.items():
            self._solver.setOptionValue(name, value)
        rows = len(self._lengths)
        self._solver.addRows(rows, np.zeros(rows), np.full(rows, np.inf), 0, [], [], [])
        # A place may go to the next shorter length for free. That keeps the prices in order, which
        # saves most of the rounds.
        self._add_columns([{row: -1, row - 1: 1} for row in range(1, rows)], cost=0)
        self._free_columns = rows - 1
        self.add([((int(self._lengths[-1]), 1),)])

    def add(self, patterns: Iterable[Pattern]) -> int:
        """Returns how many were new."""
        new = [p for p in dict.fromkeys(patterns) if p not in self._patterns]
        self._patterns.update(dict.fromkeys(new))
        columns: list[dict[int, int]] = [{} for _ in new]
        for column, pattern in zip(columns, new, strict=True):
            for length, documents in pattern:
                column[self._row[length]] = column.get(self._row[length], 0) + documents
        self._add_columns(columns, cost=1)
        return len(new)

    def solve(self, histogram: Histogram) -> tuple[list[tuple[Pattern, float]], int]:
        """Fractional counts of patterns that cover `histogram`, and a proved bound on its packs.

        If the budget ends first, the counts are the best so far, and may be none.
        """
        demand = [histogram.get(length, 0) for length in self._row]
        for row, documents in enumerate(demand):
            self._solver.changeRowBounds(row, documents, np.inf)
        present = np.flatnonzero(demand)
        knapsack = _Knapsack(self._lengths[present], self._limits)
        counts: list[float] = []
        bound = 0
        while self._budget.spend(knapsack.cost) and self._run():
            solution = self._solver.getSolution()
            counts = solution.col_value[self._free_columns :]
            prices = (np.clip(solution.row_dual, 0, 1) * _PACK).astype(np.int64)[present]
            max_price, patterns = knapsack.solve(prices)
            # No pack is worth more than `max_price`, and all the documents have to go somewhere.
            worth = sum(int(p) * demand[row] for p, row in zip(prices, present, strict=True))
            bound = max(bound, divide_up(worth, max(max_price, 1)))
            if sum(counts) <= bound - 0.5 or not self.add(patterns):
                break
        return [(p, n) for p, n in zip(self._patterns, counts, strict=False) if n > 1e-6], bound

    def _run(self) -> bool:
        pivot = 40 * len(self._row) + 6 * self._solver.getNumCol()
        self._solver.setOptionValue("simplex_iteration_limit", self._budget.left // pivot)
        self._solver.run()
        self._budget.left -= pivot * (self._solver.getInfo().simplex_iteration_count + 50)
        return bool(self._solver.getModelStatus() == highspy.HighsModelStatus.kOptimal)

    def _add_columns(self, columns: list[dict[int, int]], cost: float) -> None:
        count = len(columns)
        starts = np.cumsum([0, *map(len, columns)], dtype=np.int32)
        rows = np.array([row for column in columns for row in column], dtype=np.int32)
        values = np.array([value for column in columns for value in column.values()], dtype=float)
        self._solver.addCols(
            count, np.full(count, float(cost)), np.zeros(count), np.full(count, np.inf),
            len(rows), starts[:-1], rows, values,
        )  # fmt: skip


class _Knapsack:
    """The packs of highest price, given any number of documents of each length."""

    def __init__(self, lengths: Integers, limits: Limits) -> None:
        self._lengths, self._capacity = lengths, limits.tokens
        limited = limits.documents < limits.tokens // int(lengths[0])
        self._others = limits.documents - 1 if limited else None  # documents besides the first
        pass_cost = len(lengths) * (8_000 + 4 * limits.tokens)
        self.cost = pass_cost * (4 + (self._others or 0))

    def solve(self, prices: Integers) -> tuple[int, list[Pattern]]:
        """The highest price of a pack, and for each length its best pattern, if worth adding."""
        worth, choices = self._unlimited(prices) if self._others is None else self._layered(prices)
        totals = prices + worth[self._capacity - self._lengths]
        patterns = []
        for first in self._lengths[totals > _PACK + _GAIN].tolist():
            lengths, room = [first], self._capacity - first
            for choice in choices:
                if not choice[room]:
                    break
                lengths.append(choice[room])
                room -= choice[room]
            patterns.append(pattern_of(lengths))
        return int(totals.max()), patterns

    def _unlimited(self, prices: Integers) -> tuple[Integers, list[list[int]]]:
        """For each room, its best worth, and a length to put in it next (0 for none)."""
        worth, choice = np.zeros((2, self._capacity + 1), dtype=np.int64)
        for length, price in zip(self._lengths.tolist(), prices.tolist(), strict=True):
            if price <= worth[length]:
                continue  # shorter documents do as well in the same room
            documents = 1
            while (size := length * documents) <= self._capacity:
                offer = worth[:-size] + price * documents
                choice[size:][offer > worth[size:]] = length
                np.maximum(worth[size:], offer, out=worth[size:])
                documents *= 2
        return worth, [choice.tolist()] * (self._capacity // int(self._lengths[0]))

    def _layered(self, prices: Integers) -> tuple[Integers, list[list[int]]]:
        """The same, with one layer for each document that a pack may take."""
        worth = np.zeros(self._capacity + 1, dtype=np.int64)
        choices = []
        for _ in range(self._others or 0):
            fewer, (worth, choice) = worth, np.zeros((2, self._capacity + 1), dtype=np.int64)
            for length, price in zip(self._lengths.tolist(), prices.tolist(), strict=True):
                offer = fewer[:-length] + price
                choice[length:][offer > worth[length:]] = length
                np.maximum(worth[length:], offer, out=worth[length:])
            choices.append(choice.tolist())
        return worth, choices[::-1]
