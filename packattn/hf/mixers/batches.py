"""Gathers a packed batch's documents for a mixer, and scatters its outputs back.

    packed      a a a a b c c c .

    by length   a a a a     b          end to end   a a a a b c c c
                c c c c

A row is filled up with copies of its last token, which a causal layer never shows to the others.
In a tree, each path from a root to a leaf is a document, so a shared prefix is repeated here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.hf.batch import TokenPath

# The padding that costs about as much as one more call of a mixer.
_CPU_PADDING, _GPU_PADDING = 64, 2048


class MixerBatches(NamedTuple):
    shapes: list[tuple[int, int]]  # (rows, length) of each batch
    sources: Tensor  # for each token of each batch, its index in the flattened input
    places: Tensor  # [rows, length]: each input token's index in `sources`, or past it for padding
    cu_seqlens: Tensor | None = None  # int32, if the documents lie end to end in one row
    seq_idx: Tensor | None = None  # int32 [1, tokens], likewise

    def gather(self, x: Tensor) -> list[Tensor]:
        """From `[rows or 1, length, ...]`."""
        flat = x.expand(*self.places.shape, *x.shape[2:]).flatten(0, 1)
        gathered = flat.index_select(0, self.sources.to(x.device))
        parts = gathered.split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def scatter(self, parts: Sequence[Tensor]) -> Tensor:
        """To `[rows, length, ...]`, with zeros at padding."""
        zeros = parts[0].new_zeros(1, *parts[0].shape[2:])
        flat = torch.cat([*(part.flatten(0, 1) for part in parts), zeros])
        places = self.places.to(flat.device)
        return flat.index_select(0, places.flatten()).view(*places.shape, *flat.shape[1:])


def by_length(paths: list[TokenPath], shape: tuple[int, int], device: torch.device) -> MixerBatches:
    """Longest first. A batch takes documents until its padding would cost more than a call."""
    allowed = _CPU_PADDING if device.type == "cpu" else _GPU_PADDING
    batches: list[list[TokenPath]] = []
    padding = 0
    for path in sorted(paths, key=len, reverse=True):
        padding += len(batches[-1][0]) - len(path) if batches else 0
        if not batches or padding > allowed:
            batches.append([])
            padding = 0
        batches[-1].append(path)
    rows = [(path, len(batch[0])) for batch in batches for path in batch]
    return _build([(len(batch), len(batch[0])) for batch in batches], rows, shape, device)


def padded(paths: list[TokenPath], shape: tuple[int, int], device: torch.device) -> MixerBatches:
    """One batch, however much padding that takes."""
    longest = max(map(len, paths))
    return _build([(len(paths), longest)], [(path, longest) for path in paths], shape, device)


def end_to_end(
    paths: list[TokenPath], shape: tuple[int, int], device: torch.device
) -> MixerBatches:
    """One row with no padding and no empty document, which is what the varlen kernels take."""
    lengths = torch.tensor([len(path) for path in paths], device="cpu")
    flat = _build([(1, int(lengths.sum()))], [(path, len(path)) for path in paths], shape, device)
    if len(paths) == 1:  # one token has no strides to show causal-conv1d that its channels are last
        return flat
    return flat._replace(
        cu_seqlens=F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32),
        seq_idx=torch.repeat_interleave(lengths)[None].to(device, torch.int32),
    )


def _build(
    shapes: list[tuple[int, int]],
    padded_paths: list[tuple[TokenPath, int]],
    shape: tuple[int, int],
    device: torch.device,
) -> MixerBatches:
    """`padded_paths` has each document in order, with the length that it is filled up to."""
    sources = np.empty(sum(length for _, length in padded_paths), np.int64)
    places, start = np.full(shape[0] * shape[1], len(sources), np.int64), 0
    for path, length in padded_paths:
        own = np.arange(start, start + len(path))
        sources[start : start + length] = path[-1]
        sources[own], places[path] = path, own
        start += length
    indices = (torch.from_numpy(x).to(device) for x in (sources, places.reshape(shape)))
    return MixerBatches(shapes, *indices)
