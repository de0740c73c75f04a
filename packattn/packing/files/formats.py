"""One file's rows. The format is told from the content, so a wrong suffix does no harm."""

from __future__ import annotations

import bz2
import gzip
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from packattn.packing.files.lines import read_text
from packattn.packing.files.rows import Reading, Row, need, normal_names

BATCH = 1024  # rows of an Arrow table that are Python objects at one time


def _open_zstd(path: Path, mode: str) -> Any:
    return io.BufferedReader(need("pyarrow", path).input_stream(path, compression="zstd"))


_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}


def read_file(path: Path, reading: Reading) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; save the data to one first")
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"PAR1"):
        return _arrow_file(path, "Parquet", _parquet_batches)
    if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return _arrow_file(path, "Arrow", _ipc_batches)
    if magic.startswith(b"\x93NUMPY"):
        return _numpy(path)
    if magic.startswith(b"PK\x03\x04"):
        raise ValueError(f"{path} is a zip archive or a workbook; unpack it, or save it as CSV")
    opener: Any = next((x for start, x in _COMPRESSED.items() if re.match(start, magic)), open)
    return read_text(path, partial(opener, path, "rb"), reading)


def read_batches(name: object, batches: Iterable[Any]) -> Iterator[Row]:
    """From Arrow tables or record batches."""
    numbers = itertools.count()
    for batch in batches:
        names = normal_names(batch.schema.names, str(name))
        try:
            columns = list(map(_values, batch.columns))
        except (json.JSONDecodeError, RecursionError) as error:
            where = f"{name}, in the {len(batch)} rows from row {next(numbers)}"
            raise ValueError(f"{where}: a column of JSON holds bad JSON ({error})") from None
        for values in zip(*columns, strict=True):
            yield Row(f"{name}, row {next(numbers)}", dict(zip(names, values, strict=True)))


def _arrow_file(path: Path, kind: str, batches: Callable[[Path], Iterable[Any]]) -> Iterator[Row]:
    pa = need("pyarrow", path)
    try:
        yield from read_batches(path, batches(path))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is not a whole {kind} file: {error}") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        yield from file.iter_batches(BATCH)


def _ipc_batches(path: Path) -> Iterator[Any]:
    import pyarrow as pa

    with path.open("rb") as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            yield from (batch.slice(first, BATCH) for first in range(0, len(batch), BATCH))


def _values(column: Any) -> Any:
    from pyarrow import types

    kind = column.type
    if types.is_nested(kind) and types.is_primitive(getattr(kind, "value_type", kind)):
        return column.to_numpy(zero_copy_only=False)  # a row's ids stay one array
    restore = _restorer(kind)
    return column.to_pylist() if restore is None else list(map(restore, column.to_pylist()))


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """Gives a value back as it was in JSON, or is None if Arrow holds it so.

    A struct has the keys of every row. Left in, they would be rendered into a tool call as nulls.
    """
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if types.is_struct(kind):
        fields = {field.name: _restorer(field.type) or (lambda x: x) for field in kind}
        return lambda value: value and {k: fields[k](x) for k, x in value.items() if x is not None}
    if hasattr(kind, "value_field") and (restore := _restorer(kind.value_type)):
        return lambda values: values and list(map(restore, values))
    return None


def _numpy(path: Path) -> Iterator[Row]:
    try:
        lengths = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole array of numbers: {error}") from None
    if lengths.ndim != 1:
        raise ValueError(f"{path} must hold lengths in one dimension, got {list(lengths.shape)}")
    for index, length in enumerate(lengths):
        yield Row(f"{path}, entry {index}", {"length": length.item()})
