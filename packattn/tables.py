"""Tables for the terminal and for Markdown. Callers format the cells, and this lays them out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat, zip_longest


def aligned(rows: Sequence[Sequence[str]], *, left: int = 1, indent: int = 0) -> str:
    """Columns as wide as their widest cell: the first `left` flush left, the others flush right."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join(row(cells, widths, left=left, indent=indent) for cells in rows)


def row(cells: Sequence[str], widths: Sequence[int], *, left: int = 1, indent: int = 0) -> str:
    """One row of a table that is printed as its results arrive, so with fixed `widths`.

    A row may stop short. No cell is cut, and cells beyond `widths` are not padded.
    """
    padded = (
        cell.ljust(width) if column < left else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, chain(widths, repeat(0)), strict=False))
    )
    return (" " * indent + "  ".join(padded)).rstrip()


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))
