"""CSV and TSV under a header, or one length on each line."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from packattn.packing.files.rows import Reading, Row, normal, normal_names

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_HINT = re.compile(r"sep=(.)")  # as spreadsheets write it


def starts_a_table(line: str, reading: Reading) -> bool:
    """Whether a file's first line is a header or a length, and so no prose."""
    cells = [cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", line)]
    if not any(cells) or _HINT.fullmatch(line):
        return True
    if _NUMBER.fullmatch(cells[0]):
        return "length" in reading.columns
    return any(normal(cell) in reading.columns for cell in cells)


def read_table(path: Path, lines: Iterator[str], reading: Reading) -> Iterator[Row]:
    records = _records(path, lines, reading)
    if (first := next(records, None)) is None:
        return
    where, cells, _ = first
    if not _NUMBER.fullmatch(cells[0].strip()):
        names = normal_names(cells, where)
        if (second := next(records, None)) is None:
            reading.warn(f"{where} is taken for a header, and no row follows it")
            return
        records = itertools.chain([second], records)
    elif reading.bare_counts:
        yield from _lengths_and_counts(itertools.chain([first], records))
        return
    else:
        names, records = ["length"], itertools.chain([first], records)
    for record in records:
        yield _row(names, *record)


def _row(names: list[str], where: str, cells: list[str], delimiter: str) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise ValueError(
            f"{where}: {len(cells)} fields, where the columns are {', '.join(names)}. The first "
            f"line must name every column, a number takes no separators, and a field with "
            f"{delimiter!r} in it needs quotes"
        )
    return Row(where, dict(itertools.zip_longest(names, cells[: len(names)])))


def _lengths_and_counts(records: Iterator[tuple[str, list[str], str]]) -> Iterator[Row]:
    """`1,024` is a length and a count only beside a line such as `12,5`, and none such as `812`."""
    doubtful, widths = None, set()
    for where, cells, delimiter in records:
        if len(cells) == 1:  # the first line may have shown no delimiter
            cells = re.split("[,;\t]", cells[0])
        names = ["length", "count"] if "".join(cells[1:]).strip() else ["length"]
        if _THOUSANDS.fullmatch(text := delimiter.join(cells)):
            doubtful = doubtful or f"{where}: {text}"
        else:
            widths.add(len(names))
        yield _row(names, where, cells, delimiter)
    if doubtful and widths != {2}:
        raise ValueError(
            f"{doubtful} may be one number, or a length and a count. Remove the separator, or "
            "start the file with the header length,count"
        )


def _records(
    path: Path, lines: Iterator[str], reading: Reading
) -> Iterator[tuple[str, list[str], str]]:
    """Where each one that is not blank starts, its cells, and the delimiter."""
    skipped, delimiter = 0, None
    for first in lines:
        if hint := _HINT.fullmatch(first.rstrip("\r\n")):
            delimiter = hint[1]
        elif first.strip(" \t\r\n,;"):
            break
        skipped += 1
    else:
        return
    delimiter = delimiter or max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", first).count)
    is_tsv = delimiter == "\t" or ".tsv" in path.name.lower()
    csv.field_size_limit(2**31 - 1)
    lines, copies = itertools.tee(itertools.chain([first], lines))
    reader, warned = csv.reader(lines, delimiter=delimiter, strict=True), False
    while True:
        start = reader.line_num
        where = f"{path}, line {skipped + start + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{where}: bad CSV ({error}); check its quotes") from None
        spanned = list(itertools.islice(copies, reader.line_num - start))
        if is_tsv and len(spanned) > 1 and _are_rows(spanned, len(cells)):
            merged = (
                f"{where}: a quote that opens here closes on line {skipped + reader.line_num}, "
                "which makes those lines one row. If each is a row, put such a text in quotes and "
                "double its own, or save the file as JSON Lines"
            )
            if len(cells) > 1:
                raise ValueError(merged)
            if not warned:  # with one column, a text of several lines looks just the same
                reading.warn(merged)
            warned = True
        if "".join(cells).strip():
            yield where, cells, delimiter


def _are_rows(lines: list[str], columns: int) -> bool:
    """Whether each would be a row of its own. Many TSV files are written with no quoting."""
    rows = [line.split("\t") for line in lines if line.strip()]
    return all(len(cells) == columns and cells[0] for cells in rows)
