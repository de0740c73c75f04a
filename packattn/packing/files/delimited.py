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
_SENTENCE = re.compile(r"^#|[,;] \w+ \w")  # or a heading
_HINT = re.compile(r"sep=(.)")  # as spreadsheets write it


def starts_a_table(line: str, reading: Reading) -> bool:
    """Whether a file's first line is a header or a length, and so no prose."""
    cells = [cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", line)]
    if not any(cells) or _HINT.fullmatch(line):
        return True
    if "length" in reading.columns:  # with no tokenizer, it is prose only for the error's sake
        return bool(_NUMBER.fullmatch(cells[0])) or len(line.split()) == 1 or _names(cells, reading)
    return not _SENTENCE.search(line) and _names(cells, reading)


def _names(cells: list[str], reading: Reading) -> bool:
    return any(normal(cell) in reading.columns for cell in cells)


def read_table(path: Path, lines: Iterator[str], reading: Reading) -> Iterator[Row]:
    records = _records(path, lines, reading)
    if (first := next(records, None)) is None:
        return
    where, cells, _ = first
    has_header = not _NUMBER.fullmatch(cells[0].strip())
    names = normal_names(cells, where) if has_header else ["length"]
    if (first := next(records, None) if has_header else first) is None:
        reading.warn(f"{where} is taken for a header, and no row follows it")
        return
    records = itertools.chain([first], records)
    if reading.bare_counts and names in (["length"], ["length", "count"]):
        yield from _lengths_and_counts(records, reading, is_declared=len(names) == 2)
    else:
        yield from (_row(names, *record) for record in records)


def _row(names: list[str], where: str, cells: list[str], delimiter: str) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise ValueError(
            f"{where}: {len(cells)} fields, where the columns are {', '.join(names)}. The first "
            f"line must name every column, a number takes no separators, and a field with "
            f"{delimiter!r} in it needs quotes"
        )
    return Row(where, dict(itertools.zip_longest(names, cells[: len(names)])))


def _lengths_and_counts(
    records: Iterator[tuple[str, list[str], str]], reading: Reading, is_declared: bool
) -> Iterator[Row]:
    """Lines of `length` or `length,count`, among which `1,200` may be one number or two."""
    doubt, widths = None, set()
    for where, cells, delimiter in records:
        if len(cells) == 1:  # the first line may have shown no delimiter
            cells = re.split("[,;\t]", cells[0])
        names = ["length", "count"] if "".join(cells[1:]).strip() else ["length"]
        if _THOUSANDS.fullmatch(text := delimiter.join(cells)):
            message = (
                f"{where}: {text} may be one number, or a length and a count. Write numbers with "
                "no separators, and a histogram under the header length,count"
            )
            if ",0" in text:
                raise ValueError(message)
            doubt = doubt or (None if is_declared else message)
        else:
            widths.add(len(names))
        yield _row(names, where, cells, delimiter)
    if doubt and 1 in widths:
        raise ValueError(doubt)
    if doubt and not widths:
        reading.warn(f"{doubt}. It is read as a histogram")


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
    candidates = "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    delimiter = delimiter or max(candidates, key=re.sub(r'"[^"]*"', "", first).count)
    is_spaced = f"{delimiter} " in first  # as in `a, "b"`, where the quotes would else be text
    csv.field_size_limit(2**31 - 1)
    lines, copies = itertools.tee(itertools.chain([first], lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    warned = False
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
        rows = [line.split("\t") for line in spanned if line.strip()] if len(spanned) > 1 else []
        # Many TSV files are written with no quoting. Then each of these lines is a row.
        if delimiter == "\t" and rows and len(rows[0]) == len(rows[-1]) == len(cells):
            merged = (
                f"{where}: a quote that opens here closes on line {skipped + reader.line_num}, "
                "which makes those lines one row. If each is a row, put such a text in quotes and "
                "double its own, or save the file as JSON Lines"
            )
            if len(cells) > 1 and all(len(row) == len(cells) and row[0] for row in rows):
                raise ValueError(merged)
            if not warned:  # a quoted text of several lines can look just the same
                reading.warn(merged)
            warned = True
        if "".join(cells).strip():
            yield where, cells, delimiter
