"""A file or folder, as rows that know where they came from. Nothing is held in memory."""

from __future__ import annotations

import codecs
import csv
import gzip
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

_BATCH = 1024
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


class Row(NamedTuple):
    where: str  # for messages: the file, and the line or row
    values: dict[str, Any]  # by column name, in the form that `normal` gives


def normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_rows(path: Path, split: str | None = None) -> Iterator[Row]:
    """The format is told from the content, so a wrong suffix does no harm."""
    saved = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if split is not None and not (path / "dataset_dict.json").is_file():
        raise ValueError(f"{path} is not a saved DatasetDict, so it has no split {split!r}")
    if saved:
        return _saved_dataset(path, split)
    if path.is_dir():
        files = sorted(path.glob("*.parquet"))
        if not files:
            raise ValueError(f"{path} holds neither a saved data set nor Parquet files")
        return itertools.chain.from_iterable(map(_parquet, files))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; save the data to one first")
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1"):
        return _parquet(path)
    if magic == b"\x93NUMPY":
        return _numpy(path)
    if magic.startswith(b"PK\x03\x04"):
        raise ValueError(f"{path} is a zip archive or a workbook; unpack it, or save it as CSV")
    return _text(path, compressed=magic.startswith(b"\x1f\x8b"))


def _saved_dataset(path: Path, split: str | None) -> Iterator[Row]:
    import datasets

    data = datasets.load_from_disk(str(path), keep_in_memory=False)
    if isinstance(data, datasets.DatasetDict):
        split = next(iter(data)) if split is None and len(data) == 1 else split
        if split not in data:
            raise ValueError(f"{path} has the splits {', '.join(data)}; choose one with --split")
        data = data[split]
    return _arrow(path, data.with_format("arrow").iter(_BATCH))


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield from _arrow(path, file.iter_batches(_BATCH))
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None


def _arrow(path: Path, batches: Iterable[Any]) -> Iterator[Row]:
    import pyarrow as pa

    numbers = itertools.count()
    for batch in batches:
        names = _names(batch.schema.names, str(path))
        columns = [
            column.to_numpy(zero_copy_only=False)  # a row's ids stay one array
            if pa.types.is_primitive(getattr(column.type, "value_type", column.type))
            and not pa.types.is_primitive(column.type)
            else column.to_pylist()
            for column in batch.columns
        ]
        for values in zip(*columns, strict=True):
            yield Row(f"{path}, row {next(numbers)}", dict(zip(names, values, strict=True)))


def _numpy(path: Path) -> Iterator[Row]:
    lengths = np.load(path, mmap_mode="r")
    if lengths.ndim != 1:
        raise ValueError(f"{path} must hold lengths in one dimension, got {list(lengths.shape)}")
    for index, length in enumerate(lengths):
        yield Row(f"{path}, entry {index}", {"length": length.item()})


def _text(path: Path, compressed: bool) -> Iterator[Row]:
    opener: Any = gzip.open if compressed else open
    try:
        with opener(path, "rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if wide else "utf-8-sig"
        with opener(path, "rt", encoding=encoding, errors="surrogateescape", newline="") as file:
            first = next((line.strip() for line in file if line.strip()), "")
            file.seek(0)
            parse = _json if first.startswith(("{", "[")) else _table
            yield from parse(path, _lines(path, file))
    except (EOFError, gzip.BadGzipFile, UnicodeError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
            raise ValueError(f"{path}, line {number}: this is not UTF-8 text; save it as UTF-8")
        yield line.removeprefix("\ufeff")  # joined files have a mark in the middle


def _json(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """JSON Lines, or else one array, which does have to fit in memory."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(numbered, 2))
    opening = head[0][1].strip()
    if opening.startswith("[") and (len(head) == 1 or opening.count("[") > opening.count("]")):
        text, last = [], 1
        for number, line in itertools.chain(head, numbered):
            text.append("\n" * (number - last) + line.rstrip("\r\n"))
            last = number
        for index, entry in enumerate(_parse("".join(text), path, 1)):
            yield _json_row(f"{path}, entry {index}", entry)
        return
    for number, line in itertools.chain(head, numbered):
        yield _json_row(f"{path}, line {number}", _parse(line.strip(), path, number))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1}: bad JSON at column {error.colno} "
            f"({error.msg}). Give one value on each line, or one array"
        ) from None


def _json_row(where: str, entry: Any) -> Row:
    if isinstance(entry, dict):
        return Row(where, dict(zip(_names(entry, where), entry.values(), strict=True)))
    kinds: dict[type, str] = {list: "input_ids", str: "text"}
    return Row(where, {kinds.get(type(entry), "length"): entry})


def _table(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """CSV under a header, or one length on each line."""
    skipped, delimiter = 0, None
    for first in lines:
        if hint := re.fullmatch(r"sep=(.)", first.rstrip("\r\n")):  # as spreadsheets write it
            delimiter = hint[1]
        elif first.strip(" \t\r\n,;"):
            break
        skipped += 1
    else:
        return
    delimiter = delimiter or max(",;\t|", key=re.sub(r'"[^"]*"', "", first).count)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True)
    names: list[str] = []
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{where}: bad CSV ({error}); check its quotes") from None
        if not names and not _NUMBER.fullmatch(cells[0].strip()):
            names = _names(cells, where)
        elif "".join(cells).strip():
            names = names or ["length"]
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"{where}: {len(cells)} fields, where the columns are {', '.join(names)}. The "
                    f"first line must name every column, and a field with {delimiter!r} in it "
                    "needs quotes"
                )
            yield Row(where, dict(itertools.zip_longest(names, cells[: len(names)])))


def _names(raw: Iterable[str], where: str) -> list[str]:
    names = [normal(name) for name in raw]
    if len(set(names)) < len(names):
        for name in filter(None, names):
            if names.count(name) > 1:
                raise ValueError(f"{where}: two columns are named {name!r}")
    return names
