"""Packs as Parquet: one row for each pack, in the columns that TRL's own packing gives."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packattn.packing.examples import IGNORE
from packattn.packing.files.corpus import Corpus
from packattn.packing.packs import Packs

FORMAT_VERSION = 1

_GROUP_TOKENS = 1 << 20
_GROUPS_IN_A_FILE = 128
_NAME = re.compile(r"train-\d{5,}-of-(?P<files>\d{5,})\.parquet")
_COLUMNS = {
    "input_ids": pa.int32(),
    "labels": pa.int32(),
    "seq_lengths": pa.int32(),
    "document_ids": pa.int64(),  # each document's place in the input, from 0
}


def write_parquet(
    folder: Path, corpus: Corpus, packs: Packs, advance: Callable[[int], object]
) -> None:
    """`advance` is told how many more packs have been written."""
    about = {"version": FORMAT_VERSION, "capacity": packs.capacity}
    fields = [(name, pa.list_(kind)) for name, kind in _COLUMNS.items()]
    schema = pa.schema(fields, metadata={"packattn": json.dumps(about)})
    rows = max(_GROUP_TOKENS // packs.capacity, 1)
    groups = [range(first, min(first + rows, len(packs))) for first in range(0, len(packs), rows)]
    tables = _tables(corpus, packs, groups, schema)
    files = -(-len(groups) // _GROUPS_IN_A_FILE)
    for number in range(files):
        name = f"train-{number:05}-of-{files:05}.parquet"
        with pq.ParquetWriter(folder / name, schema, compression="zstd") as writer:
            for _, table in zip(range(_GROUPS_IN_A_FILE), tables, strict=False):
                writer.write_table(table)
                advance(len(table))


def foreign_files(folder: Path) -> list[Path]:
    """What `folder` holds besides the files of one call of `write_parquet`.

    The metadata alone proves nothing, since Arrow copies it into every file derived from ours.
    """
    paths = sorted(folder.iterdir())
    names = {path: _NAME.fullmatch(path.name) for path in paths}
    files = {path: int(name["files"]) for path, name in names.items() if name and _is_packs(path)}
    # Of two sets of shards, nothing tells which is ours.
    return [path for path in paths if path not in files or len(set(files.values())) > 1]


def _is_packs(path: Path) -> bool:
    try:
        schema = pq.read_schema(path) if path.is_file() else pa.schema([])
    except pa.ArrowException:
        return False
    return b"packattn" in (schema.metadata or {}) and schema.names == list(_COLUMNS)


def _tables(corpus: Corpus, packs: Packs, groups: list[range], schema: Any) -> Iterator[Any]:
    origins = np.cumsum(corpus.lengths, dtype=np.int64) - corpus.lengths
    for group in groups:
        # TRL miscounts positions after a document of length 0, so those are left out.
        kept = ([span for span in packs.spans(index) if span[1] < span[2]] for index in group)
        spans = [pack for pack in kept if pack]
        flat = np.array([span for pack in spans for span in pack], dtype=np.int64)
        documents, starts, stops = flat.reshape(-1, 3).T
        lengths = stops - starts
        firsts = np.concatenate([[0], np.cumsum(lengths)])  # of each span, in this table
        places = origins[documents] + starts
        ids, labels = corpus.tokens(places.tolist(), lengths.tolist()).T.copy()
        labels[firsts[:-1]] = IGNORE
        by_span = np.cumsum([0, *map(len, spans)])
        columns = [(firsts[by_span], ids), (firsts[by_span], labels)]
        columns += [(by_span, lengths), (by_span, documents)]
        arrays = [
            pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values, kind))
            for (offsets, values), kind in zip(columns, _COLUMNS.values(), strict=True)
        ]
        yield pa.Table.from_arrays(arrays, schema=schema)
