"""Rows of token ids, with their targets and any document boundaries."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from packattn.packing.examples import LOSS_MASKS, Example, as_array
from packattn.packing.files.rows import Row
from packattn.packing.pieces import MAX_CAPACITY

_PLAIN = ("labels", "attention_mask", "seq_lengths", *LOSS_MASKS)  # which `Example` reads
_BOUNDARIES = ("position_ids", "seq_idx", "cu_seqlens", "cu_seq_lens_q")


def read_ids(row: Row, column: str) -> tuple[Example, set[str]]:
    """The example, and the columns that it was read from."""
    given = [name for name in _PLAIN if row.values.get(name) is not None]
    values = {"input_ids": as_list(row, column)} | {name: as_list(row, name) for name in given}
    if np.isscalar(values.get("labels")):
        raise ValueError(f"{row.where}: labels must have one entry for each token")
    example = Example(values, row.where)
    ids, labels = example.ids, example.labels
    if len(ids) and not (ids.min() >= 0 and max(ids.max(), labels.max()) <= MAX_CAPACITY):
        raise ValueError(f"{row.where}: token ids must be from 0 to 2^31 - 1")
    first, read = "seq_lengths" if "seq_lengths" in values else None, {column, *_PLAIN}
    for name in _BOUNDARIES:
        value = row.values.get(name)
        if not (is_list(value) or " " in str(value).strip()):
            continue
        lengths, is_whole = _lengths_by(row, name, values)
        read |= {name} if is_whole else set()
        if lengths and first and lengths != [length for length in example.lengths if length]:
            raise ValueError(f"{row.where}: {first} and {name} give different documents")
        if lengths and not first:
            example.lengths, first = lengths, name
    return example, read


def is_list(value: Any) -> bool:
    return isinstance(value, (list, np.ndarray)) or (isinstance(value, str) and "[" in value)


def as_list(row: Row, column: str) -> Any:
    """In CSV a list is text, such as `[1, 2]` or `1 2`."""
    value = row.values[column]
    if not isinstance(value, str):
        return value
    try:
        return json.loads("[" + ",".join(re.findall(r"[^\s,]+", value.strip(" []"))).lower() + "]")
    except (ValueError, RecursionError):
        raise ValueError(
            f"{row.where}: {column} must be a list of integers, got {value[:40]!r}"
        ) from None


def _lengths_by(row: Row, column: str, values: dict[str, Any]) -> tuple[list[int], bool]:
    """The documents that `column` shows, without padding, and whether it says nothing more."""
    marks, size = as_array(as_list(row, column)), len(values["input_ids"])
    if marks.ndim != 1 or marks.dtype.kind not in "iu":  # such as positions on several axes
        return [], False
    marks = marks.astype(np.int64)
    real = as_array(values.get("attention_mask", [1] * size)) != 0
    if column.startswith("cu_") and len(marks):
        if marks[0] != 0 or marks[-1] not in (size, real.sum()) or (np.diff(marks) < 0).any():
            raise ValueError(f"{row.where}: {column} must rise from 0 to its {size} tokens")
        marks = np.repeat(np.arange(len(marks) - 1), np.diff(marks))
    if len(marks) not in (size, real.sum()):
        raise ValueError(f"{row.where} has {size} input_ids, but {len(marks)} {column}")
    marks = marks[real] if len(marks) == size else marks
    steps = np.diff(marks)
    starts = np.flatnonzero(steps <= 0 if column == "position_ids" else steps) + 1
    lengths: list[int] = np.diff(starts, prepend=0, append=len(marks)).tolist()
    return lengths if len(marks) else [], column != "position_ids" or not (steps > 1).any()
