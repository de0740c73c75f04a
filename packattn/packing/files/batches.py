"""Turns a batch of rows into documents: their lengths, their tokens, and what to report."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packattn.packing.examples import IGNORE
from packattn.packing.files.columns import IdColumn, LengthColumn, Schema
from packattn.packing.files.lengths import count_column, read_lengths
from packattn.packing.files.rows import Row
from packattn.packing.files.token_ids import read_ids
from packattn.packing.pieces import MAX_DOCUMENTS, MAX_LENGTH, Overlong
from packattn.packing.text.encoder import Encoder


class ShownDocument(NamedTuple):
    where: str
    ids: NDArray[np.int64]
    targets: NDArray[np.bool_]  # those that are trained on, once it is cut to the capacity


class RowBatch(NamedTuple):
    source: str
    schema: Schema
    rows: list[Row]
    to_show: int


class BatchResult(NamedTuple):
    source: str
    rows: int
    lengths: list[int]
    repeats: list[int] | None  # of each length
    tokens: bytes
    counts: Counter[str]
    unused: set[str]
    forms: dict[bool, str]  # where the first chat is, and the first text
    shown: list[ShownDocument]


@dataclasses.dataclass
class BatchReader:
    """Turns rows into documents. Each worker has a copy.

    Attributes:
        encoder: For text and chats.
        keeps_tokens: Whether the tokens are wanted, or only their numbers.
        only_chats: Whether the user gave a chat template, which plain text would not use.
    """

    encoder: Encoder | None
    capacity: int
    overlong: Overlong
    keeps_tokens: bool
    only_chats: bool

    def __call__(self, batch: RowBatch) -> BatchResult:
        source, schema, rows, to_show = batch
        names = {name for row in rows for name in row.values} - {""}
        result = BatchResult(source, len(rows), [], None, b"", Counter(), names, {}, [])
        if isinstance(schema, LengthColumn):
            return _lengths(result, rows, schema.column)
        tokens = []
        for where, ids, labels in self._documents(rows, schema, result):
            if len(ids) > MAX_LENGTH:
                raise ValueError(f"{where}: {len(ids):,} tokens, over the limit of {MAX_LENGTH:,}")
            targets = self._targets(labels, result.counts)
            result.lengths.append(len(ids))
            if len(result.shown) < to_show:
                result.shown.append(ShownDocument(where, ids, targets))
            if self.keeps_tokens:
                tokens.append(np.stack([ids, labels], axis=1, dtype=np.int32).tobytes())
        return result._replace(tokens=b"".join(tokens))

    def _documents(self, rows: list[Row], schema: Any, result: BatchResult) -> Iterator[Any]:
        if isinstance(schema, IdColumn):
            result.unused.clear()
            for row in rows:
                example, read = read_ids(_having(row, schema.column), schema.column)
                result.unused.update(row.values.keys() - read - {""})
                for start, stop in itertools.pairwise([0, *itertools.accumulate(example.lengths)]):
                    yield row.where, example.ids[start:stop], example.labels[start:stop]
            return
        assert self.encoder is not None
        self.encoder.counts = result.counts
        for row in rows:
            ids, labels, is_chat = self.encoder(row.values, schema, row.where)
            if self.only_chats and not is_chat:
                raise ValueError(
                    f"{row.where} is plain text, so --chat-template would not be used. To make a "
                    "chat of two columns, name them with --prompt-column and --completion-column"
                )
            result.forms.setdefault(is_chat, row.where)
            yield row.where, ids, labels
        result.unused.difference_update(schema.columns(chats=True in result.forms))

    def _targets(self, labels: NDArray[np.int64], counts: Counter[str]) -> NDArray[np.bool_]:
        targets: NDArray[np.bool_] = labels != IGNORE
        targets[:1] = False
        had_any = targets.any()
        counts["documents_with_no_target"] += not had_any
        if len(targets) > self.capacity and self.overlong == "split":
            targets[:: self.capacity] = False
        elif len(targets) > self.capacity and self.overlong == "drop":
            targets[:] = False
        elif len(targets) > self.capacity and self.overlong == "truncate":
            targets[self.capacity :] = False
            counts["documents_truncated_to_no_target"] += bool(had_any and not targets.any())
        counts["targets"] += int(np.count_nonzero(targets))
        return targets


def _lengths(result: BatchResult, rows: list[Row], column: str) -> BatchResult:
    repeats = []
    for row in rows:
        for length, count in read_lengths(_having(row, column), column):
            if count > MAX_DOCUMENTS:
                raise ValueError(
                    f"{row.where}: {count:,} documents, over the limit of {MAX_DOCUMENTS:,}"
                )
            result.lengths.append(length)
            repeats.append(count)
    result.unused.difference_update({column, *map(count_column, rows)})
    return result._replace(repeats=repeats)


def _having(row: Row, column: str) -> Row:
    if row.values.get(column) is None:
        raise ValueError(f"{row.where}: {column} is missing")
    return row
