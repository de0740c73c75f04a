"""How many documents of each length a file has, for the benchmarks."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from packattn.packing.files.columns import ColumnChoice, LengthColumn, find_schema
from packattn.packing.files.lengths import count_column, read_lengths
from packattn.packing.files.rows import Reading
from packattn.packing.files.sources import read_rows
from packattn.packing.files.token_ids import read_ids

_ADVICE = "Give lengths or input_ids, such as the folder that `packattn pack --out` writes"


def read_histogram(path: Path, warn: Callable[[str], object] = warnings.warn) -> Counter[int]:
    """From lengths or token ids. Empty documents are left out."""
    reading = Reading(ColumnChoice().wanted(tokenises=False), warn, bare_counts=True)
    histogram, unused, has_ids = Counter[int](), set[str](), False
    for row in read_rows(path, reading):
        try:
            schema = find_schema(row, ColumnChoice(), tokenises=False)
        except ValueError:
            raise ValueError(
                f"{row.where}: found {', '.join(row.values)[:200]}. {_ADVICE}"
            ) from None
        if isinstance(schema, LengthColumn):
            for length, count in read_lengths(row, schema.column):
                histogram[length] += count
            unused |= row.values.keys() - {schema.column, count_column(row), ""}
        else:
            histogram.update(read_ids(row, "input_ids")[0].lengths)
            has_ids = True
    if unused:
        warn(f"{path}: these columns are not read: {', '.join(sorted(unused))}")
    if has_ids and histogram.keys() == {2}:
        raise ValueError(f"{path} holds pairs. For lengths and counts, write lines of length,count")
    del histogram[0]
    if not +histogram:
        raise ValueError(f"{path} holds no document with a token in it")
    return +histogram
