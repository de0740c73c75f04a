"""All the documents of some sources. Lengths stay in memory; tokens, if wanted, go to disk."""

from __future__ import annotations

import contextlib
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from packattn.packing.files.batches import BatchReader, BatchResult, RowBatch, ShownDocument
from packattn.packing.files.columns import ColumnChoice, LengthColumn, Schema, find_schema
from packattn.packing.files.sources import Source
from packattn.packing.files.workers import map_in_order
from packattn.packing.pieces import MAX_DOCUMENTS

_BATCH_TOKENS, _FIRST_BATCH, _MOST_ROWS = 1 << 16, 16, 1024


class Corpus:
    """Call `read`, and then use the attributes.

    Attributes:
        lengths: Of each document.
        counts: Of targets, documents without one, and what the chat template left out.
        has_tokens: False if any row gave only a length.
        unused: The columns that played no part.
    """

    lengths: NDArray[np.int32]

    def __init__(
        self,
        reader: BatchReader,
        choice: ColumnChoice,
        spool: IO[bytes] | None,
        warn: Callable[[str], object],
    ) -> None:
        self._reader, self._choice, self._spool, self._warn = reader, choice, spool, warn
        self._lengths, self._rows, self._tokens, self._to_show = array("i"), 0, 0, 0
        self._repeats: list[tuple[int, NDArray[np.int32]]] = []  # from some place in `_lengths`
        self._documents, self._forms = 0, dict[tuple[str, bool], str]()
        self.counts, self.unused = Counter[str](), set[str]()
        self.has_tokens = True

    def read(
        self,
        sources: Iterable[Source],
        processes: int,
        advance: Callable[[int], object],
        to_show: int,
        show: Callable[[ShownDocument], object],
    ) -> None:
        """`advance` is told how many more rows were read. `show` gets the first documents."""
        self._to_show = to_show
        processes = processes if self._reader.encoder else 1  # else parsing is most of the work
        results: Any = map_in_order(self._reader, self._batches(sources), processes)
        with contextlib.closing(results):
            for result in results:
                for document in result.shown[: self._to_show]:
                    self._to_show -= 1
                    show(document)
                self._add(result)
                advance(result.rows)
        if not self._documents:
            raise ValueError("the data holds no documents")
        self.lengths = np.frombuffer(self._lengths, dtype=np.int32)
        if self._repeats:  # only now, so that too many are refused before they take memory
            repeats = np.ones_like(self.lengths)
            for start, some in self._repeats:
                repeats[start : start + len(some)] = some
            self.lengths = np.repeat(self.lengths, repeats)

    def tokens(self, starts: list[int], lengths: list[int]) -> NDArray[np.int32]:
        """`[tokens, 2]`: the ids and labels of these spans of all the documents' tokens."""
        assert self._spool is not None
        tokens, place = np.empty((sum(lengths), 2), np.int32), 0
        for start, length in zip(starts, lengths, strict=True):
            self._spool.seek(start * tokens.strides[0])
            self._spool.readinto(tokens[place : place + length])  # type: ignore[attr-defined]
            place += length
        return tokens

    def _batches(self, sources: Iterable[Source]) -> Iterator[RowBatch]:
        for name, rows in sources:
            if (first := next(rows, None)) is None:
                self._warn(f"{name} holds no rows")
                continue
            schema = find_schema(first, self._choice, self._reader.encoder is not None)
            if isinstance(schema, LengthColumn) and (self._spool or self._to_show):
                raise ValueError(
                    f"{first.where}: {schema.column} holds no token ids, so there is nothing for "
                    f"{'--out to write' if self._spool else '--show to print'}. Give input_ids, "
                    "or text and --tokenizer"
                )
            rows = itertools.chain([first], rows)
            while batch := list(itertools.islice(rows, self._batch_rows(schema))):
                yield RowBatch(name, schema, batch, self._to_show)

    def _batch_rows(self, schema: Schema) -> int:
        if isinstance(schema, LengthColumn):
            return _MOST_ROWS
        rows = _BATCH_TOKENS * self._rows // self._tokens if self._tokens else _FIRST_BATCH
        return min(max(rows, 1), _MOST_ROWS)

    def _add(self, result: BatchResult) -> None:
        for is_chat, where in result.forms.items():
            self._forms.setdefault((result.source, is_chat), where)
        text, chat = (self._forms.get((result.source, is_chat)) for is_chat in (False, True))
        if text and chat:
            raise ValueError(f"{text} is plain text, but {chat} is a chat")
        self._documents += len(result.lengths) if result.repeats is None else sum(result.repeats)
        if self._documents > MAX_DOCUMENTS:
            raise ValueError(
                f"{result.source}: {self._documents:,} documents by now, over the limit of "
                f"{MAX_DOCUMENTS:,}"
            )
        if result.repeats is not None:
            self.has_tokens = False
            if set(result.repeats) - {1}:
                self._repeats.append((len(self._lengths), np.array(result.repeats, np.int32)))
        self._lengths.extend(result.lengths)
        self._rows, self._tokens = self._rows + result.rows, self._tokens + sum(result.lengths)
        self.counts.update(result.counts)
        self.unused |= result.unused
        if self._spool:
            self._spool.write(result.tokens)
