"""Text files: JSON Lines, one JSON value, a table, or a document on each line."""

from __future__ import annotations

import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from packattn.packing.files.delimited import read_table, starts_a_table
from packattn.packing.files.rows import Reading, Row, normal_names

MAX_NESTING = 100

_TABLES, _PROSE, _JSON = {".csv", ".tsv"}, {".txt", ".text"}, {".json", ".jsonl", ".ndjson"}
_NO_PROSE = re.compile(r'\{\s*("|$)|\[\s*($|["{\[]|[-+.\deE,\s]*\]?$)')  # "[1] Notes" is prose


def read_text(path: Path, open_bytes: Callable[[], IO[bytes]], reading: Reading) -> Iterator[Row]:
    lines, blank = _lines(path, open_bytes), 0
    for line in lines:
        if first := line.strip():
            break
        blank += 1
    else:
        return
    lines = itertools.chain(itertools.repeat("\n", blank), [line], lines)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & _PROSE and not (_NO_PROSE.match(first) or starts_a_table(first, reading)):
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"text": line.rstrip("\r\n")})
    elif first.startswith(("{", "[")) or (
        first[0] == first[-1] == '"'
        and not suffixes & _TABLES
        and not starts_a_table(first, reading)
        and (suffixes & _JSON or _is_whole(first))
    ):
        yield from _json(path, lines)
    else:
        if suffixes & _PROSE and "length" not in reading.columns:
            reading.warn(f"{path} is read as a table, since its first line names a column")
        yield from read_table(path, lines, reading)


def read_template(path: Path) -> str:
    """Jinja, or the `chat_template` of a JSON file such as `tokenizer_config.json`."""
    text: Any = "".join(_lines(path, partial(io.BytesIO, path.read_bytes())))
    if path.suffix.lower() == ".json":
        config = _parse(text, path, 1)
        text = config.get("chat_template") if isinstance(config, dict) else None
    if not isinstance(text, str) or "messages" not in text:
        raise ValueError(f"{path} holds no chat template, which is Jinja that renders `messages`")
    return text


def _lines(path: Path, open_bytes: Callable[[], IO[bytes]]) -> Iterator[str]:
    number = 1
    try:
        with open_bytes() as file:
            encoding = json.detect_encoding(file.read(4))  # UTF-8, 16 or 32, with a BOM or without
        with io.TextIOWrapper(open_bytes(), encoding, newline="") as text:
            for line in text:
                if "\0" in line:
                    raise ValueError(f"{path}, line {number}: this is binary data, not text")
                yield line.removeprefix("\ufeff")  # joined files have a BOM in the middle
                number += 1
    except UnicodeDecodeError as error:
        number += len(error.object[: error.start + 1].splitlines()) - 1
        raise ValueError(
            f"{path}, line {number}: this is not {error.encoding.upper()} text ({error.reason}); "
            "save it as UTF-8"
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}, line {number}: it is damaged or cut short ({error})") from None


def _json(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """JSON Lines, or else one array or object, which does have to fit in memory."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(numbered, 2))
    opening = head[0][1].strip()
    if opening.startswith("["):
        is_one_value = len(head) == 1 or opening.count("[") > opening.count("]")
    else:
        is_one_value = opening.startswith("{") and opening.endswith(("{", "[", ","))
    if not is_one_value:
        for number, line in itertools.chain(head, numbered):
            where, entry = f"{path}, line {number}", _parse(line.strip(), path, number)
            if line.count("[") + line.count("{") > MAX_NESTING:
                _check_nesting(entry, where)
            yield _row(where, entry)
        return
    text, last = [], 1
    for number, line in itertools.chain(head, numbered):
        text.append("\n" * (number - last) + line.rstrip("\r\n"))
        last = number
    whole = _parse("".join(text), path, 1)
    for index, entry in enumerate(whole if isinstance(whole, list) else [whole]):
        where = f"{path}, entry {index}" if isinstance(whole, list) else str(path)
        _check_nesting(entry, where)
        yield _row(where, entry)


def _is_whole(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1}: bad JSON at column {error.colno} "
            f"({error.msg}). Give one value on each line, or one array"
        ) from None
    except RecursionError:
        raise _too_deep(f"{path}, line {first_line}") from None
    except ValueError as error:  # an integer of thousands of digits
        raise ValueError(f"{path}, line {first_line}: bad JSON ({error})") from None


def _check_nesting(entry: Any, where: str) -> None:
    level = [entry]
    for _ in range(MAX_NESTING + 1):
        inner = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not inner:
            return
        level = [*itertools.chain.from_iterable(inner)]
    raise _too_deep(where)


def _too_deep(where: str) -> ValueError:
    return ValueError(f"{where}: the JSON is nested over the limit of {MAX_NESTING} levels")


def _row(where: str, entry: Any) -> Row:
    if isinstance(entry, dict):
        return Row(where, dict(zip(normal_names(entry, where), entry.values(), strict=True)))
    if isinstance(entry, list):
        return Row(where, {"messages" if entry and type(entry[0]) is dict else "input_ids": entry})
    return Row(where, {"text" if isinstance(entry, str) else "length": entry})
