"""Packs of trees, shaped like the batches of preference and RL training.

The shapes are synthetic. Each segment's length is drawn, independently of the others, from a data
set in `workloads` whose documents are of about the right size for its role. None of those sets
records where its prompts end.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from packattn.bench import workloads
from packattn.bench.forest import Forest

EXACT = "tree-2048+16x256"  # a prompt of 2,048 with 16 responses of 256

_GROUP_SIZE = 8  # the default of TRL's GRPO trainers
_ROLLOUTS = 4
_TURNS = 2, 6  # the fewest and the most in a rollout


class _Segment(NamedTuple):
    length: int
    depth: int  # 0 for a root


_Tree: TypeAlias = Iterator[_Segment]  # in depth-first order


def _group(generator: random.Random, *, prompt: str, response: str, responses: int) -> _Tree:
    yield _Segment(workloads.draw_one(prompt, generator), 0)
    for _ in range(responses):
        yield _Segment(workloads.draw_one(response, generator), 1)


def _multi_turn(generator: random.Random) -> _Tree:
    """Rollouts of one task, under a chat template that drops the reasoning of earlier turns.

    So each turn forks: its reasoning is a leaf, and the conversation goes on beside it.

        task ─┬─ turn ─┬─ reasoning
              │        └─ turn ─┬─ reasoning
              │                 └─ the last turn, with its reasoning
              └─ the next rollout
    """
    draw = partial(workloads.draw_one, generator=generator)
    yield _Segment(draw("wikipedia"), 0)
    for _ in range(_ROLLOUTS):
        turns = generator.randint(*_TURNS)
        for depth in range(1, turns):
            yield _Segment(draw("alpaca"), depth)
            yield _Segment(draw("gsm8k"), depth + 1)
        yield _Segment(draw("alpaca") + draw("gsm8k"), turns)


DRAWN: dict[str, Callable[[random.Random], _Tree]] = {
    "dpo": partial(_group, prompt="squad", response="alpaca", responses=2),
    "grpo": partial(_group, prompt="squad", response="gsm8k", responses=_GROUP_SIZE),
    "multi-turn": _multi_turn,
}


def has(name: str) -> bool:
    return name in DRAWN or name.startswith("tree")


def forest_of(name: str, tokens: int, seed: int = 0) -> Forest:
    """Trees that hold exactly `tokens`, each counted once. The last tree is cut to fit."""
    if name in DRAWN:
        forest = _fill(partial(DRAWN[name], random.Random(seed)), tokens)
        if sum(forest.repeated_lengths()) == tokens:
            raise ValueError(f"{name} shares no token in a pack of only {tokens}; give more tokens")
        return forest
    levels = _levels(name)
    size = 0
    for count, length in reversed(levels):
        size = count * (length + size)
    if size > tokens:
        raise ValueError(f"{name} needs a pack of at least {size} tokens, got {tokens}")
    return _fill(partial(_exact, levels), tokens)


def _levels(name: str) -> list[tuple[int, int]]:
    """From the root down: how many children each segment of the level above has, and how long."""
    if not (match := re.fullmatch(r"tree-([1-9]\d*)((?:\+[1-9]\d*x[1-9]\d*)+)", name)):
        raise ValueError(
            f"a tree is its root's length, then +CHILDRENxLENGTH for each level, as in {EXACT}; "
            f"got {name!r}"
        )
    below = re.findall(r"(\d+)x(\d+)", match[2])
    return [(1, int(match[1])), *((int(count), int(length)) for count, length in below)]


def _exact(levels: Sequence[tuple[int, int]]) -> _Tree:
    pending = [0]  # the depths of the segments to come, the next one last
    while pending:
        depth = pending.pop()
        yield _Segment(levels[depth][1], depth)
        if depth + 1 < len(levels):
            pending += [depth + 1] * levels[depth + 1][0]


def _fill(next_tree: Callable[[], _Tree], tokens: int) -> Forest:
    lengths: list[int] = []
    parents: list[int] = []
    path = [-1]  # then the latest segment at each depth
    while tokens > 0:
        for length, depth in next_tree():
            parents.append(path[depth])
            path[depth + 1 :] = [len(lengths)]
            lengths.append(min(length, tokens))
            tokens -= lengths[-1]
            if not tokens:
                break
    return Forest(tuple(lengths), tuple(parents))
