"""Load balancing: batches of like attention cost share a step, so no rank waits long."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packattn.packing.pieces import Integers

# Batches are matched by cost only among this many steps. Sorting a whole epoch would fill each
# step with documents of one length.
_WINDOW = 64


def match_by_cost(costs: NDArray[Any], world_size: int, seed: tuple[int, ...]) -> Integers:
    """The batch of each step and rank, as `[steps, world_size]`. `costs` must fill whole steps."""
    window = np.arange(len(costs)) // (_WINDOW * world_size)
    matched = np.lexsort((costs, window)).reshape(-1, world_size)
    generator = np.random.default_rng(seed)
    return generator.permuted(generator.permutation(matched), axis=1)
