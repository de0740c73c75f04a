"""Rows to documents. Lengths stay in memory; tokens, if they are wanted, go to disk."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packattn.packing.examples import IGNORE, LOSS_MASKS, TOKEN_COLUMNS, Example
from packattn.packing.files.rows import Row, normal
from packattn.packing.files.text import TEXT_COLUMNS, tokenise
from packattn.packing.pieces import MAX_CAPACITY

_LENGTH_COLUMNS = ("length", "lengths", "len", "num_tokens", "n_tokens", "token_count")
_BATCH = 256


class Corpus:
    """The documents of some rows.

    Args:
        column: Holds the ids, text or lengths. The default is to go by the usual names.
        tokenizer: For text.
        spool: A folder to keep the tokens in. Without one, only lengths are kept.

    Attributes:
        lengths: Of each document.
        first_targets: Where each one's first target is, or its length if it has none. Rows that
            give only lengths leave this empty.
        unused: The columns that played no part.
    """

    def __init__(
        self, rows: Iterable[Row], column: str | None, tokenizer: Any, spool: Path | None
    ) -> None:
        self._column = None if column is None else normal(column)
        self._tokenizer, self._spool = tokenizer, spool
        self._lengths, self._first_targets = array("i"), array("i")
        self.unused: set[str] = set()
        with contextlib.ExitStack() as stack:
            self._file = spool and stack.enter_context((spool / "tokens").open("wb"))
            self._read(iter(rows))
        if not self._lengths:
            raise ValueError("the data holds no documents")
        self.lengths = np.frombuffer(self._lengths, dtype=np.int32)
        self.first_targets = np.frombuffer(self._first_targets, dtype=np.int32)

    def tokens(self) -> NDArray[np.int32]:
        """`[tokens, 2]`: the id and label of every token of every document, mapped from disk."""
        assert self._spool is not None
        if not self.lengths.any():
            return np.zeros((0, 2), dtype=np.int32)
        return np.asarray(np.memmap(self._spool / "tokens", np.int32, "r")).reshape(-1, 2)

    def _read(self, rows: Any) -> None:
        if (first := next(rows, None)) is None:
            return
        kind, column = self._kind_of(first)
        used = {column, *{"length": ["count"], "ids": TOKEN_COLUMNS, "text": []}[kind]}
        used |= {"completion"} if column == "prompt" else set()
        rows = itertools.chain([first], rows)
        while batch := list(itertools.islice(rows, _BATCH)):
            for row in batch:
                if row.values.get(column) is None:
                    raise ValueError(f"{row.where}: {column} is missing")
                self.unused.update(row.values.keys() - used - {""})
            if kind == "length":
                for row in batch:
                    _refuse_total(row)
                    count = _whole(row, "count") if "count" in row.values else 1
                    self._lengths.extend(array("i", [_whole(row, column)]) * count)
            elif kind == "ids":
                for row in batch:
                    self._add(row.where, _token_columns(row, column))
            else:
                for row, values in zip(
                    batch, tokenise(batch, column, self._tokenizer), strict=True
                ):
                    self._add(row.where, values)
        self.unused -= {"seq_lengths"}
        self.unused |= {"token_type_ids"} & first.values.keys()

    def _kind_of(self, row: Row) -> tuple[str, str]:
        names = TEXT_COLUMNS if self._tokenizer else ("input_ids", *_LENGTH_COLUMNS)
        wanted = names if self._column is None else (self._column,)
        found = [name for name in wanted if name in row.values]
        if not found:
            text = not self._tokenizer and not self._column and row.values.keys() & TEXT_COLUMNS
            raise ValueError(
                f"{row.where}: expected a column named {' or '.join(wanted[:3])}, found "
                f"{', '.join(row.values)[:200]}. "
                + ("Text needs --tokenizer" if text else "Name the right one with --column")
            )
        if self._tokenizer:
            if len(found) > 1:
                raise ValueError(f"{row.where}: choose among {', '.join(found)} with --column")
            return "text", found[0]
        value = row.values[found[0]]
        if found[0] == "input_ids" or isinstance(value, (list, np.ndarray)) or "[" in str(value):
            return "ids", found[0]
        if self._spool is not None:
            raise ValueError(
                f"{row.where}: {found[0]} holds no token ids, so there is nothing for --out to "
                "write. Give input_ids, or text and --tokenizer"
            )
        return "length", found[0]

    def _add(self, where: str, values: dict[str, Any]) -> None:
        example = Example(values, where)
        ids, labels = example.ids, example.labels
        if len(ids) and not (ids.min() >= 0 and max(ids.max(), labels.max()) <= MAX_CAPACITY):
            raise ValueError(f"{where}: token ids must be from 0 to 2^31 - 1")
        start = 0
        for length in example.lengths:
            targets = labels[start + 1 : start + length] != IGNORE
            self._lengths.append(length)
            self._first_targets.append(int(targets.argmax()) + 1 if targets.any() else length)
            start += length
        if self._file:
            self._file.write(np.stack([ids, labels], axis=1).astype(np.int32).tobytes())


def _refuse_total(row: Row) -> None:
    label = next(iter(row.values.values()))
    if isinstance(label, str) and label.strip(" :").lower() in ("total", "totals", "grand total"):
        raise ValueError(f"{row.where}: {label!r} looks like a sum of the other rows; remove it")


def _whole(row: Row, column: str) -> int:
    value = row.values.get(column)
    # A data frame writes 12 as 12.0. But 1.000 may be a thousand, so it is refused.
    match = re.fullmatch(r"\+?[0-9]+(\.00?|(\.[0-9]+)?[eE]\+?[0-9]+)?", str(value).strip())
    number = float(match[0]) if match else -1.0
    if not (0 <= number <= MAX_CAPACITY and number.is_integer()):
        raise ValueError(
            f"{row.where}: {column} must be a whole number from 0 to 2^31 - 1, with no "
            f"separators; got {str(value)[:40]!r}"
        )
    return int(number)


def _token_columns(row: Row, column: str) -> dict[str, Any]:
    values = {"input_ids": _as_list(row, column)}
    for name in ("labels", "attention_mask", "seq_lengths", *LOSS_MASKS):
        if row.values.get(name) is not None:
            values[name] = _as_list(row, name)
    if np.isscalar(values.get("labels")):
        raise ValueError(f"{row.where}: labels must have one entry for each token")
    return values


def _as_list(row: Row, column: str) -> Any:
    """In CSV a list is text, such as `[1, 2]` or `1 2`."""
    value = row.values[column]
    if not isinstance(value, str):
        return value
    try:
        return json.loads("[" + ",".join(re.findall(r"[^\s,]+", value.strip(" []"))).lower() + "]")
    except json.JSONDecodeError:
        raise ValueError(
            f"{row.where}: {column} must be a list of integers, got {value[:40]!r}"
        ) from None
