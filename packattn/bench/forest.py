"""The trees of a pack, and where their paths and subtrees lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Forest(NamedTuple):
    """Segments in depth-first order, as `Layout.from_tree` takes them.

    A segment's path is its ancestors from the root down, and then itself. Nothing is cached, so a
    contender's set-up pays for all that it derives.
    """

    lengths: tuple[int, ...]
    parents: tuple[int, ...]

    def leaves(self) -> list[int]:
        inner = set(self.parents)
        return [segment for segment in range(len(self.parents)) if segment not in inner]

    def path_lengths(self) -> list[int]:
        """The tokens on each segment's path."""
        found: list[int] = []
        for length, parent in zip(self.lengths, self.parents, strict=True):
            found.append(length + (found[parent] if parent >= 0 else 0))
        return found

    def repeated_lengths(self) -> tuple[int, ...]:
        """The documents that stand for these trees where nothing is shared: one for each leaf."""
        lengths = self.path_lengths()
        return tuple(lengths[leaf] for leaf in self.leaves())

    def path_tokens(self, segments: Iterable[int], device: torch.device) -> Tensor:
        """The index of each token on the paths of `segments`, one path after another."""
        offsets = [0, *itertools.accumulate(self.lengths)]
        steps = [step for segment in segments for step in self._path(segment)]
        lengths = [self.lengths[step] for step in steps]
        *starts, total = 0, *itertools.accumulate(lengths)
        shifts = [offsets[step] - start for step, start in zip(steps, starts, strict=True)]
        return torch.arange(total, device=device) + _for_each_token(shifts, lengths, device)

    def subtree_stops(self, device: torch.device) -> Tensor:
        """For each token, where its segment's subtree ends. The queries up to there see it."""
        stops = list(itertools.accumulate(self.lengths))
        for segment in reversed(range(len(stops))):
            if (parent := self.parents[segment]) >= 0:
                stops[parent] = max(stops[parent], stops[segment])
        return _for_each_token(stops, list(self.lengths), device).int()

    def _path(self, segment: int) -> list[int]:
        path = []
        while segment >= 0:
            path.append(segment)
            segment = self.parents[segment]
        return path[::-1]


def _for_each_token(values: list[int], lengths: list[int], device: torch.device) -> Tensor:
    table = torch.tensor([values, lengths], device=device)
    return table[0].repeat_interleave(table[1], output_size=sum(lengths))
