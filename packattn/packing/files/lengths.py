"""Rows of lengths, each with a count or without."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from packattn.packing.files.rows import Row
from packattn.packing.files.token_ids import as_list, is_list
from packattn.packing.pieces import MAX_CAPACITY, MAX_LENGTH

LENGTH_COLUMNS = ("length", "lengths", "len", "num_tokens", "n_tokens", "token_count")
_COUNT_COLUMNS = ("count", "counts")
_IN_A_HISTOGRAM = ("frequency", "freq", "occurrences")  # counts only if no other column is there
# A data frame writes 12 as 12.0. But 1.000 may be a thousand, so it is refused.
_WHOLE = re.compile(r"\+?[0-9]+(\.(00?|0{4,})|(\.[0-9]+)?[eE][-+]?[0-9]+)?")


def count_column(row: Row) -> str | None:
    names = _COUNT_COLUMNS + _IN_A_HISTOGRAM if len(row.values) == 2 else _COUNT_COLUMNS
    return next((name for name in names if name in row.values), None)


def read_lengths(row: Row, column: str) -> Iterator[tuple[int, int]]:
    """Each length and its count. A row may hold a list of each."""
    label = next(iter(row.values.values()))
    if isinstance(label, str) and label.strip(" :").lower() in ("total", "totals", "grand total"):
        raise ValueError(f"{row.where}: {label!r} looks like a sum of the other rows; remove it")
    lengths, name = _entries(row, column), count_column(row)
    counts = [1] * len(lengths) if name is None else _entries(row, name)
    if len(counts) != len(lengths):
        raise ValueError(f"{row.where}: {len(lengths)} in {column}, but {len(counts)} in {name}")
    for length, count in zip(lengths, counts, strict=True):
        yield _whole(row, column, length, MAX_LENGTH), _whole(row, name, count, MAX_CAPACITY)


def _entries(row: Row, column: str) -> Any:
    return as_list(row, column) if is_list(row.values[column]) else [row.values[column]]


def _whole(row: Row, column: str | None, value: Any, most: int) -> int:
    if type(value) is int and 0 <= value <= most:
        return value
    match = _WHOLE.fullmatch(str(value).strip())
    number = float(match[0]) if match else -1.0
    if not (0 <= number <= most and number.is_integer()):
        raise ValueError(
            f"{row.where}: {column} must be a whole number from 0 to {most:,}, with no "
            f"separators; got {str(value)[:40]!r}"
        )
    return int(number)
