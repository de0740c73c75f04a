"""A picture of the same documents, padded and packed."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from packattn.packing.packs import Packs

_ROWS = 40
_COLOURS = ("#3b6fb6", "#f0a03c", "#4aa583", "#c8553d", "#8e6bb0")


def plot(path: Path, packs: Packs, padded_rows: int) -> None:
    """A sample of rows of each kind, evenly spaced in the order of their longest document."""
    sample = np.linspace(0, len(packs) - 1, min(len(packs), 50 * _ROWS)).astype(int)
    packed = [[stop - start for _, start, stop in packs.spans(index)] for index in sample]
    padded = [[length] for row in packed for length in row]
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panels = (("Padded", padded, padded_rows), ("Packed", packed, len(packs)))
    for axes, (name, rows, count) in zip(figure.subplots(1, 2), panels, strict=True):
        rows.sort(key=max)
        shown = [rows[i] for i in np.linspace(0, len(rows) - 1, min(len(rows), _ROWS)).astype(int)]
        for height, lengths in enumerate(shown):
            bars = list(zip(np.cumsum([0, *lengths[:-1]]), lengths, strict=True))
            axes.broken_barh(bars, (height, 0.85), facecolors=_COLOURS)
        wasted = 1 - packs.tokens / (count * packs.capacity)
        axes.set_title(f"{name}: {count:,} rows, {wasted:.1%} padding")
        axes.set(xlim=(0, packs.capacity), ylim=(0, len(shown)), yticks=[], facecolor="#ececec")
        axes.set(xlabel="tokens", ylabel=f"{len(shown)} of the rows")
    figure.savefig(path, dpi=150)


def formats() -> list[str]:
    return list(Figure().canvas.get_supported_filetypes())
