"""Trees for tests, and their oracle: each root-to-leaf path alone, under a mask of its own."""

import itertools
import random
from typing import NamedTuple

import torch

from packattn import Layout
from packattn.backend_checks.config import differentiate


class Tree(NamedTuple):
    lengths: list
    parents: list
    bidirectional: list | None = None

    @property
    def tokens(self):
        return sum(self.lengths)

    def layout(self):
        return Layout.from_tree(self.lengths, self.parents, bidirectional=self.bidirectional)

    def path_to(self, segment):
        return [] if segment < 0 else [*self.path_to(self.parents[segment]), segment]

    def paths(self):
        """The segments from a root to each leaf."""
        inner = set(self.parents)
        return [self.path_to(i) for i in range(len(self.parents)) if i not in inner]

    def tokens_of(self, segments):
        offsets = [0, *itertools.accumulate(self.lengths)]
        tokens = [token for i in segments for token in range(offsets[i], offsets[i + 1])]
        return torch.tensor(tokens, dtype=torch.int64)

    def flags(self):
        return self.bidirectional or [False] * len(self.lengths)

    def __add__(self, other):
        """Both, in one pack."""
        moved = [parent + len(self.parents) * (parent >= 0) for parent in other.parents]
        return Tree(
            self.lengths + other.lengths, self.parents + moved, self.flags() + other.flags()
        )


def random_tree(seed, segments=9, lengths=(0, 0, 1, 1, 2, 7, 16, 31, 64, 65, 100), roots=True):
    """With `roots`, it may be several trees."""
    draw = random.Random(seed)
    parents, path = [-1], [-1, 0]
    for segment in range(1, segments):
        del path[max(len(path) - draw.choice([0, 0, 0, 0, 1, 1, 2, 3]), 1 if roots else 2) :]
        parents.append(path[-1])
        path.append(segment)
    flags = [draw.random() < 0.3 for _ in parents]
    return Tree([draw.choice(lengths) for _ in parents], parents, flags)


def group(prompt, responses):
    return Tree([prompt, *responses], [-1, *[0] * len(responses)])


def attend_by_paths(tree, inputs, dtype, **options):
    """Outputs and gradients, in `dtype`. A token's results come from the first path it is on."""
    sinks, slopes = options.pop("sinks", None), options.pop("alibi_slopes", None)
    roots = [i for i, parent in enumerate(tree.parents) if parent < 0]
    paths = tree.paths()
    tokens = list(map(tree.tokens_of, paths))

    def by_path(x):
        return x[torch.cat(tokens)].split(list(map(len, tokens)))

    def attend(q, k, v, sinks):
        outs, lses, done = [], [], 0
        for path, own, *qkv in zip(paths, tokens, *map(by_path, (q, k, v)), strict=True):
            new = int((own >= done).sum())
            done += new
            slope = slopes if slopes is None or slopes.ndim == 1 else slopes[roots.index(path[0])]
            out, lse = _attend(*qkv, new, _last_keys(tree, path), sinks, slope, **options)
            outs.append(out)
            lses.append(lse)
        outs.append(q.new_zeros(len(q) - done, q.shape[1], v.shape[2]))
        lses.append(q.new_full((q.shape[1], len(q) - done), -torch.inf))
        return torch.cat(outs), torch.cat(lses, 1)

    inputs = inputs._make(None if x is None else x.cpu().to(dtype) for x in inputs)
    return differentiate(attend, inputs, None if sinks is None else sinks.cpu().to(dtype))


def _last_keys(tree, path):
    """For each token of the path, the last that it may see."""
    last, flags = [], tree.flags()
    for segment in path:
        own = range(len(last), len(last) + tree.lengths[segment])
        last += [own[-1] if flags[segment] else token for token in own]
    return torch.tensor(last, dtype=torch.int64)


def _attend(q, k, v, queries, last_keys, sinks, slopes, window=(-1, -1), softcap=None):
    """The path's last `queries` rows."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    key = torch.arange(len(k))
    q, query, last_keys = (x[len(k) - queries :] for x in (q, key, last_keys))
    ahead = key - query[:, None]
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes.to(q)[:, None, None] * ahead.abs()
    left, right = window[0] if window[0] >= 0 else len(k), window[1] if window[1] > 0 else len(k)
    is_hidden = (key > last_keys[:, None]) | (ahead < -left) | (ahead > right)
    scores = scores.masked_fill(is_hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v), scores.logsumexp(2)
