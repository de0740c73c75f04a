"""NNLSHP of Krell et al. 2021 (arXiv 2107.02027).

It finds the mix of exactly full packs, of up to three documents, whose histogram is nearest to the
data's. Places with no document become padding, and documents with no place get a pack each.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from packattn.packing.planning.plan import Histogram, Limits, Plan, pattern_of, realise

MAX_CAPACITY = 1024
MAX_DOCUMENTS = 3

# The paper's weights: a place of up to 8 tokens is cheap to leave empty.
_SHORT, _SHORT_WEIGHT = 8, 0.09


def least_squares(histogram: Histogram, limits: Limits) -> Plan:
    capacity = limits.tokens
    packs = _full_packs(capacity, min(limits.documents, MAX_DOCUMENTS))
    weights = np.where(np.arange(capacity + 1) <= _SHORT, _SHORT_WEIGHT, 1.0)
    weights[0] = 0  # stands for no document
    target = np.zeros(capacity + 1)
    target[list(histogram)] = list(histogram.values())
    chosen, counts = _solve(packs, weights, target)
    wanted = [
        (pattern_of(filter(None, lengths)), round(count))
        for lengths, count in zip(packs[chosen].tolist(), counts.tolist(), strict=True)
    ]
    plan, left = realise(wanted, histogram, substitute=False)
    return plan + [(((length, 1),), documents) for length, documents in left.items()]


def _full_packs(capacity: int, documents: int) -> NDArray[np.int64]:
    """Every `[a, b, c]` with `a <= b <= c` that adds up to the capacity. Zeros are no document."""
    a, b = np.triu_indices(capacity // 2 + 1)
    packs = np.stack([a, b, capacity - a - b], axis=1).astype(np.int64)
    keep = (packs[:, 1] <= packs[:, 2]) & (np.count_nonzero(packs, axis=1) <= documents)
    return packs[keep]  # type: ignore[no-any-return]


def _solve(
    packs: NDArray[np.int64], weights: NDArray[np.float64], target: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Which packs are in the best mix, and how many of each."""
    try:
        from scipy.optimize import nnls
    except ImportError:
        raise ImportError('"nnlshp" needs SciPy: install it, or the `data` extra') from None

    matrix = np.zeros((len(target), len(packs)))
    np.add.at(matrix, (packs, np.arange(len(packs))[:, None]), weights[packs])
    counts, _ = nnls(matrix, weights * target)
    chosen = np.flatnonzero(counts)
    return chosen, counts[chosen]
