r"""A tree of segments, as the table that a `Layout` holds and the kernels read.

Segments lie end to end in depth-first order, so each subtree is one range of tokens. A first child
continues its parent in memory as well as in position. Such a stretch of a path is a *run*, and the
kernels loop over a run as they do over a document.

          0            segment     0 0 0 1 1 2 3 3 4
         / \           position    0 1 2 3 4 5 5 6 3
        1   4          run         a a a a a a b b c
       / \
      2   3            The path to segment 3 is the start of run a, and then run b.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# The table is int32 `[segments + 1, COLUMNS]`. Its last row, an empty root, is for the padding.
PARENT = 0  # a segment, or -1
BIDIRECTIONAL = 1
POSITION = 2  # of the segment's first token
RUN_START = 3  # the first token of its run
RUN_PARENT = 4  # the segment that comes before that run on the path, or -1. It is never empty
NEXT_RUN = 5  # the next segment that starts a run, or the last row
SUBTREE_STOP = 6  # the token after its last descendant
TREE_TOKENS = 7  # of its whole tree
SPLITS = 8  # of each of its key tiles in the backward, if its subtree calls for some; or else 0
SPLIT_KEYS_BEFORE = 9  # the sum of `SPLITS * whole tiles of keys` over the earlier segments
COLUMNS = 10

_MAX_TILE = 128  # keys; every tile's size divides it
_MIN_SWEEP = 512  # tokens, for one split


def build_table(
    lengths: Sequence[int], parents: Sequence[int], bidirectional: Sequence[int]
) -> Tensor:
    """Raises `ValueError`, naming the entry, unless `parents` is in depth-first order."""
    lengths, parents = [*lengths, 0], [*parents, -1]
    starts = [0]
    for length in lengths:
        starts.append(starts[-1] + length)
    subtree_stops = [starts[end] for end in _subtree_ends(parents)]
    roots: list[int] = []
    for segment, parent in enumerate(parents):
        roots.append(segment if parent < 0 else roots[parent])
    columns = (
        parents,
        [*bidirectional, 0],
        *_runs(starts, parents),
        subtree_stops,
        [subtree_stops[root] - starts[root] for root in roots],
        *_splits(starts, parents, roots, subtree_stops),
    )
    with torch.inference_mode(False):  # autograd saves it
        return torch.tensor(columns, dtype=torch.int32, device="cpu").T.contiguous()


def _subtree_ends(parents: list[int]) -> list[int]:
    """For each segment, the first later one that is not its descendant."""
    ends, path = [len(parents)] * len(parents), [-1]
    for segment, parent in enumerate(parents):
        if not -1 <= parent < segment:
            raise ValueError(
                "a parent must be an earlier segment, or -1 for a root, but "
                f"parents[{segment}] is {parent}"
            )
        while path[-1] > parent:
            ends[path.pop()] = segment
        if path[-1] != parent:
            raise ValueError(
                f"segments must be in depth-first order, but parents[{segment}] is {parent}, "
                f"whose subtree ended before segment {ends[parent]}"
            )
        path.append(segment)
    return ends


def _runs(starts: list[int], parents: list[int]) -> tuple[list[int], ...]:
    """The columns from `POSITION` to `NEXT_RUN`. Empty segments do not break a run."""
    positions: list[int] = []
    run_starts: list[int] = []
    run_parents: list[int] = []
    next_runs: list[int] = []
    tips: list[int] = []  # the last segment with tokens on each segment's path, itself included
    for segment, parent in enumerate(parents):
        start, tip = starts[segment], -1 if parent < 0 else tips[parent]
        has_tokens = starts[segment + 1] > start
        continues = tip >= 0 and starts[tip + 1] == start
        tips.append(segment if has_tokens else tip)
        positions.append(0 if tip < 0 else positions[tip] + starts[tip + 1] - starts[tip])
        run_starts.append(run_starts[tip] if continues else start)
        run_parents.append(run_parents[tip] if continues else tip)
        if has_tokens and not continues:
            next_runs += [segment] * (segment - len(next_runs))
    next_runs += [len(parents) - 1] * (len(parents) - len(next_runs))
    return positions, run_starts, run_parents, next_runs


def _splits(
    starts: list[int], parents: list[int], roots: list[int], subtree_stops: list[int]
) -> tuple[list[int], list[int]]:
    """A key tile sweeps its subtree. It gets a split for each length of the tree's longest path.

    No program then runs much longer than it would with the prefixes repeated. And since no token
    has more ancestors than that length, the splits of a tree hold no more keys than it has tokens.
    So the host can size the grid and the workspace without reading the table.
    """
    keys = [-((starts[i] - starts[i + 1]) // _MAX_TILE) * _MAX_TILE for i in range(len(parents))]
    path_keys: list[int] = []
    sweeps = [_MIN_SWEEP] * len(parents)  # by root
    for segment, parent in enumerate(parents):
        path_keys.append(keys[segment] + (0 if parent < 0 else path_keys[parent]))
        sweeps[roots[segment]] = max(sweeps[roots[segment]], path_keys[segment])
    splits, keys_before = [], [0]
    for segment, root in enumerate(roots):
        count = (subtree_stops[segment] - starts[segment]) // sweeps[root]
        splits.append(count if count > 1 else 0)
        keys_before.append(keys_before[-1] + splits[-1] * keys[segment])
    return splits, keys_before[:-1]


def scan_paths(
    table: Tensor, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """For each segment, `values` combined from its root down to it. 0 must be the identity."""
    values = _with_padding_row(values)
    for above in _ancestors(table):
        values = combine(values[above], values)
    return values[:-1]


def sum_subtrees(table: Tensor, values: Tensor) -> Tensor:
    """For each segment, the sum of `values` over it and its descendants."""
    values = _with_padding_row(values)
    for above in _ancestors(table):
        values = values.index_add(0, above, values)
    return values[:-1]


def is_leaf(table: Tensor) -> Tensor:
    """bool `[segments]`. A segment's first child, if it has one, is the next segment."""
    return table[1:, PARENT] != torch.arange(len(table) - 1, device=table.device)


def _ancestors(table: Tensor) -> Iterator[Tensor]:
    """Pointer jumping: the ancestors 1, 2, 4, ... levels up, and past a root the last row."""
    above = table[:, PARENT].long() % len(table)
    for _ in range(max(len(table) - 2, 0).bit_length()):
        yield above
        above = above[above]


def _with_padding_row(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])
