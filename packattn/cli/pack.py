"""`packattn pack`: what packing would save on a data set, and the packed data set itself."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np

from packattn import tables
from packattn.packing import Packs, pack
from packattn.packing.files.corpus import Corpus
from packattn.packing.files.rows import read_rows
from packattn.packing.packer import Algorithm
from packattn.packing.pieces import Overlong

REPORT_VERSION = 1
_PADDED_BATCH = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="JSON Lines, CSV, Parquet, a saved `datasets` folder, or one length on each line",
    )
    add("--capacity", type=int, required=True, metavar="N", help="the most tokens in a pack")
    add("--algorithm", choices=get_args(Algorithm), default="best", help="default: best")
    add("--max-documents", type=int, metavar="N", help="the most documents in a pack")
    add(
        "--overlong",
        choices=get_args(Overlong),
        default="error",
        help="what becomes of a document over the capacity (default: error)",
    )
    add("--seed", type=int, default=0, help="for the shuffle (default: 0)")
    add("--column", metavar="NAME", help="where the ids, text or lengths are")
    add("--split", metavar="NAME", help="which split of a saved DatasetDict")
    add("--tokenizer", metavar="NAME", help="a name or folder for AutoTokenizer; reads text")
    add("--out", type=Path, metavar="DIR", help="write the packs there, as Parquet")
    add("--plot", type=Path, metavar="FILE", help="draw padded and packed rows")
    add("--overwrite", action="store_true", help="replace an earlier --out or --plot")
    add("--json", action="store_true", help="print the report as JSON")
    add("--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    from tqdm import tqdm

    def progress(what: str, unit: str, items: Any = None, total: int | None = None) -> Any:
        interval = 0.1 if sys.stderr.isatty() else 10
        return tqdm(items, what, total, unit=unit, mininterval=interval, disable=arguments.quiet)

    tokenizer = None
    if arguments.tokenizer is not None:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    sources = [read_rows(path, arguments.split) for path in arguments.data]
    with _stopping_cleanly(), _staged(arguments.out) as out, _staged(arguments.plot) as picture:
        with progress("Reading", " rows", itertools.chain(*sources)) as rows:
            corpus = Corpus(rows, arguments.column, tokenizer, out and out.parent)
        packs = pack(corpus.lengths, arguments.capacity, **_options(arguments))
        if not packs:
            raise ValueError(f"every document is over the capacity of {arguments.capacity}")
        report = _report(corpus, packs, arguments.overlong)
        if out is not None:
            from packattn.packing.files.parquet import write_parquet

            out.mkdir()
            with progress("Writing", " packs", total=len(packs)) as bar:
                write_parquet(out, corpus, packs, bar.update)
            report["columns_left_out"] = sorted(corpus.unused)
        if picture is not None:
            from packattn.packing.files.plot import plot

            plot(picture, packs, report["padded_rows"])
        _check_outputs(arguments)  # again, since the run may have been long
    print(json.dumps(report, indent=2) if arguments.json else _describe(report))
    return 0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("algorithm", "max_documents", "overlong", "seed")
    return {name: getattr(arguments, name) for name in names}


def _check(arguments: argparse.Namespace) -> None:
    """Everything that can fail before the data is read."""
    needs = [("tqdm", "data"), ("pyarrow", "data"), ("datasets", "data")]
    needs += [("transformers", "hf")] if arguments.tokenizer else []
    needs += [("matplotlib", "plot")] if arguments.plot else []
    for module, extra in needs:
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"this needs {module}: install it, or the `{extra}` extra")
    pack([], arguments.capacity, **_options(arguments))
    if arguments.plot is not None:
        from packattn.packing.files.plot import formats

        if arguments.plot.suffix[1:].lower() not in formats():
            raise ValueError(f"--plot must end in one of {', '.join(formats())}")
    _check_outputs(arguments)


def _check_outputs(arguments: argparse.Namespace) -> None:
    out, picture = arguments.out, arguments.plot
    if picture is not None and picture.exists() and not (arguments.overwrite and picture.is_file()):
        raise ValueError(f"{picture} exists; --overwrite replaces a file")
    if out is None:
        return
    for path in filter(None, [*arguments.data, picture, Path.cwd()]):
        if path.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"--out {out} is replaced whole, so {path} must lie outside it")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        from packattn.packing.files.parquet import foreign_files

        if foreign := (foreign_files(out) if out.is_dir() else [out]):
            raise ValueError(
                f"{out} holds something other than earlier packs, {foreign[0].name}; move it, or "
                "choose another --out"
            )
        if not arguments.overwrite:
            raise ValueError(f"{out} holds earlier packs; --overwrite replaces them")


@contextlib.contextmanager
def _staged(target: Path | None) -> Iterator[Path | None]:
    """A path in a scratch folder, which takes the place of `target` only if all goes well."""
    if target is None:
        yield None
        return
    name, target = f"new{target.suffix}", target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new, old = Path(scratch, name), Path(scratch, "old")
        yield new
        try:
            if target.is_dir():
                target.rename(old)
            new.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """A scheduler's SIGTERM unwinds the stack as Ctrl-C does, so scratch folders are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(corpus: Corpus, packs: Packs, overlong: Overlong) -> dict[str, Any]:
    rows = np.random.default_rng(0).permutation(packs._pieces.lengths)
    firsts = np.arange(0, len(rows), _PADDED_BATCH)
    batched = int(np.maximum.reduceat(rows, firsts) @ np.diff(firsts, append=len(rows)))
    report = {
        "version": REPORT_VERSION,
        "capacity": packs.capacity,
        "documents": len(corpus.lengths),
        "empty_documents": int((corpus.lengths == 0).sum()),
        "tokens": packs.tokens + packs.lost_tokens,
        "median_length": int(np.median(corpus.lengths)),
        "max_length": int(corpus.lengths.max()),
        "padded_rows": len(rows),
        "padded_efficiency": packs.tokens / (len(rows) * packs.capacity),
        "batch_padded_efficiency": packs.tokens / batched if batched else 1.0,
        "packs": len(packs),
        "efficiency": packs.efficiency,
        "packing_factor": packs.packing_factor,
        "lower_bound": packs.lower_bound,
        "overlong_documents": packs.overlong_documents,
        "lost_documents": packs.lost_documents,
        "lost_tokens": packs.lost_tokens,
    }
    if len(corpus.first_targets):
        none = corpus.first_targets >= corpus.lengths
        cut_off = ~none & (corpus.first_targets >= packs.capacity) & (overlong == "truncate")
        report["documents_with_no_target"] = int(none.sum())
        report["documents_truncated_to_no_target"] = int(cut_off.sum())
    return report


def _describe(report: dict[str, Any]) -> str:
    minimum = "so this is optimal" if report["packs"] == report["lower_bound"] else "proved"
    lines = {
        "Documents": "{documents:,}, of {tokens:,} tokens "
        "(median {median_length:,}, longest {max_length:,})",
        "Padded": f"{{padded_rows:,}} rows of {{capacity:,}}, "
        f"{1 - report['padded_efficiency']:.2%} padding "
        f"({1 - report['batch_padded_efficiency']:.2%} in random batches of {_PADDED_BATCH})",
        "Packed": f"{{packs:,}} packs of {{capacity:,}}, {1 - report['efficiency']:.2%} padding, "
        "{packing_factor:.2f} documents each",
        "Lower bound": f"{{lower_bound:,}} packs, {minimum}",
        "Overlong": "{overlong_documents:,} documents",
        "Lost": "{lost_documents:,} documents, {lost_tokens:,} tokens",
    }
    lines = {name: line.format(**report) for name, line in lines.items()}
    if report["empty_documents"]:
        lines["Empty"] = f"{report['empty_documents']:,} documents, which --out does not write"
    if report.get("documents_with_no_target") or report.get("documents_truncated_to_no_target"):
        lines["No target"] = (
            f"{report['documents_with_no_target']:,} documents as given, and "
            f"{report['documents_truncated_to_no_target']:,} more after truncation"
        )
    if report.get("columns_left_out"):
        lines["Not written"] = ", ".join(report["columns_left_out"])
    return tables.aligned(list(lines.items()), left=2)
