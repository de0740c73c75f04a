"""Rows of token ids, with their targets and any document boundaries."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from packattn.packing.examples import LOSS_MASKS, Example, as_array
from packattn.packing.files.rows import Row
from packattn.packing.pieces import MAX_CAPACITY

_PER_TOKEN = ("labels", "attention_mask", *LOSS_MASKS)
_BOUNDARIES = ("seq_lengths", "position_ids", "seq_idx", "cu_seqlens", "cu_seq_lens_q")
ID_COLUMNS = frozenset({*_PER_TOKEN, *_BOUNDARIES})  # what is read beside the ids


def read_ids(row: Row, column: str) -> Example:
    given = [name for name in (*_PER_TOKEN, "seq_lengths") if row.values.get(name) is not None]
    values = {"input_ids": as_list(row, column)} | {name: as_list(row, name) for name in given}
    if np.isscalar(values.get("labels")):
        raise ValueError(f"{row.where}: labels must have one entry for each token")
    example = Example(values, row.where)
    ids, labels = example.ids, example.labels
    if len(ids) and not (ids.min() >= 0 and max(ids.max(), labels.max()) <= MAX_CAPACITY):
        raise ValueError(f"{row.where}: token ids must be from 0 to 2^31 - 1")
    first = "seq_lengths" if "seq_lengths" in values else None
    for name in _BOUNDARIES[1:]:
        if is_list(row.values.get(name)) or " " in str(row.values.get(name)).strip():
            lengths = _lengths_by(row, name, values)
            if first and lengths != [length for length in example.lengths if length]:
                raise ValueError(f"{row.where}: {first} and {name} give different documents")
            if not first and lengths:
                example.lengths, first = lengths, name
    return example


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


def _lengths_by(row: Row, column: str, values: dict[str, Any]) -> list[int]:
    """The documents that `column` shows, without the row's padding."""
    marks, size = as_array(as_list(row, column)), len(values["input_ids"])
    if marks.ndim != 1 or (marks.size and marks.dtype.kind not in "iu"):
        raise ValueError(f"{row.where}: {column} must be a flat list of integers")
    marks = marks.astype(np.int64)
    if column.startswith("cu_"):
        if not len(marks) or marks[0] != 0 or marks[-1] != size or (np.diff(marks) < 0).any():
            raise ValueError(f"{row.where}: {column} must rise from 0 to its {size} tokens")
        marks = np.repeat(np.arange(len(marks) - 1), np.diff(marks))
    elif len(marks) != size:
        raise ValueError(f"{row.where} has {size} input_ids, but {len(marks)} {column}")
    if "attention_mask" in values:
        marks = marks[as_array(values["attention_mask"]) != 0]
    steps = np.diff(marks)
    starts = np.flatnonzero(steps != (1 if column == "position_ids" else 0)) + 1
    if column == "position_ids" and (marks[starts] > marks[:1]).any():
        raise ValueError(
            f"{row.where}: position_ids must count up by 1, or start again with a document"
        )
    lengths: list[int] = np.diff(starts, prepend=0, append=len(marks)).tolist()
    return lengths if len(marks) else []
