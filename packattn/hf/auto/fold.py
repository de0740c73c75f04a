"""From padded rows to a tree of their unique tokens. NumPy on the host, with no loop over tokens.

    rows, sorted      packed tokens     spread
    a b c d .         a b c d e x y     0 1 2 3 7
    a b e . .                           0 1 4 7 7
    . . . x y                           7 7 7 5 6

Sorting the rows puts them in depth-first order. A row then adds only the tokens that follow its
longest common prefix with the row before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from packattn.layout import Layout

Array: TypeAlias = NDArray[Any]


class Fold(NamedTuple):
    sources: Array  # [tokens]: for each packed token, its place in the flattened batch
    spread: Array  # [rows, length]: the packed token at each place, and `tokens` at padding
    layout: Layout  # on the host

    @property
    def tokens(self) -> int:
        return len(self.sources)


def unpadded(real: Array) -> Fold:
    """Each row's real tokens are one document."""
    sources = np.flatnonzero(real)
    spread = np.where(real, real.cumsum().reshape(real.shape) - 1, len(sources))
    return Fold(sources, spread, Layout.from_lengths(torch.from_numpy(real.sum(1))))


def shared(real: Array, inputs: Sequence[Array]) -> Fold:
    """Rows share their first real tokens for as long as all the `[rows, length]` inputs agree."""
    rows, length = real.shape
    lengths = real.sum(1)
    columns = np.argsort(~real, axis=1, kind="stable")  # each row's real tokens first
    keys = np.stack([np.take_along_axis(x, columns, 1) for x in inputs], axis=-1)
    order = np.array(sorted(range(rows), key=lambda row: keys[row, : lengths[row]].tobytes()))
    keys, lengths, places = keys[order], lengths[order], order[:, None] * length + columns[order]

    depth = np.arange(length)
    filled = depth < lengths[:, None]
    agrees = (keys[1:] == keys[:-1]).all(-1) & filled[1:] & filled[:-1]
    common = np.r_[0, np.logical_and.accumulate(agrees, axis=1).sum(1)]
    if not common.any():
        return unpadded(real)

    new = filled & (depth >= common[:, None])
    # A token that is not new is the latest new one at its depth.
    tokens = np.maximum.accumulate(np.where(new, new.cumsum().reshape(new.shape) - 1, -1), axis=0)
    sources = places[new]
    spread = np.full(real.size, len(sources))
    spread[places[filled]] = tokens[filled]

    adding = np.flatnonzero(common < lengths)
    forks = common[adding]
    parents = np.where(forks > 0, tokens[adding, forks - 1], -1)
    layout = _tree(tokens[adding, forks], parents, len(sources))
    return Fold(sources, spread.reshape(real.shape), layout)


def _tree(firsts: Array, parents: Array, tokens: int) -> Layout:
    """From the first token that each row adds, and the token before it in that row, or -1."""
    breaks = (parents < 0) | (parents != firsts - 1)  # the other rows extend the row before
    firsts, parents = firsts[breaks], parents[breaks]
    starts = np.union1d(firsts, parents + 1)
    lengths = torch.from_numpy(np.diff(starts, append=tokens))
    if (parents < 0).all():
        return Layout.from_lengths(lengths)
    before = starts - 1
    before[np.searchsorted(starts, firsts)] = parents
    return Layout.from_tree(lengths, torch.from_numpy(np.searchsorted(starts, before, "right") - 1))
