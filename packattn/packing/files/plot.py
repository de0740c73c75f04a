"""A picture of the same documents, padded and packed, to one scale."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from packattn.packing.packs import Packs

_BARS = 120  # in the taller panel
_SAMPLE = 2000  # packs
_COLOURS = ("#3b6fb6", "#f0a03c", "#4aa583", "#c8553d", "#8e6bb0")


def draw(packs: Packs) -> Figure:
    """Both panels count rows on one axis, so an area is a number of tokens in either.

    With many rows, a bar stands for several, in the order of their longest document.
    """
    lengths = np.sort(packs._pieces.lengths)
    sample = _evenly(len(packs), _SAMPLE)
    packed = sorted(([b - a for _, a, b in packs.spans(index)] for index in sample), key=max)
    packed_bars = min(max(round(_BARS * len(packs) / len(lengths)), 1), len(packs))
    panels = [
        ("Padded", len(lengths), [[x] for x in lengths[_evenly(len(lengths), _BARS)].tolist()]),
        ("Packed", len(packs), [packed[index] for index in _evenly(len(packed), packed_bars)]),
    ]
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, (name, count, rows) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        height = count / len(rows)
        axes.broken_barh([(0, packs.capacity)], (0, count), facecolors="#dcdcdc")
        for index, row in enumerate(rows):
            bars = list(zip(np.cumsum([0, *row[:-1]]), row, strict=True))
            axes.broken_barh(bars, (index * height, height), facecolors=_COLOURS, linewidth=0)
        wasted = 1 - packs.tokens / (count * packs.capacity)
        axes.set_title(f"{name}: {count:,} rows, {wasted:.1%} padding")
        axes.set(xlim=(0, packs.capacity), ylim=(0, len(lengths)), xlabel="tokens")
    padded = figure.axes[0]
    padded.set_ylabel("rows")
    padded.yaxis.set_major_locator(MaxNLocator(integer=True))
    padded.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def plot(path: Path, packs: Packs) -> None:
    draw(packs).savefig(path, dpi=150)


def formats() -> list[str]:
    return list(Figure().canvas.get_supported_filetypes())


def _evenly(count: int, most: int) -> Any:
    """The middle of each of up to `most` equal parts of `range(count)`."""
    parts = min(count, most)
    return (2 * np.arange(parts) + 1) * count // (2 * parts)
