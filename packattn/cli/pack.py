"""`packattn pack`: what packing would save on a data set, and the packed data set itself."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

from packattn import cli
from packattn.packing import pack
from packattn.packing.files import show
from packattn.packing.files.batches import BatchReader, ShownDocument
from packattn.packing.files.columns import ColumnChoice
from packattn.packing.files.corpus import Corpus
from packattn.packing.files.lines import read_template
from packattn.packing.files.report import describe, make_report
from packattn.packing.files.rows import Reading, need, normal
from packattn.packing.files.sources import find_sources
from packattn.packing.files.staging import clear_abandoned, staged
from packattn.packing.files.workers import default_processes
from packattn.packing.packer import Algorithm
from packattn.packing.pieces import Overlong, check_integer
from packattn.packing.text import omissions
from packattn.packing.text.encoder import Encoder, TrainOn

_NEED_A_TOKENIZER = ("prompt_column", "completion_column", "chat_template")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="a file of JSON, CSV, Parquet, text or lengths; a folder; or a data set's Hub id",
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
    add("--split", metavar="NAME", help="of a folder or a Hub data set (default: train)")
    add("--subset", metavar="NAME", help="of one that has several configurations")
    add("--column", metavar="NAME", help="where the ids, text, chats or lengths are")
    add(
        "--prompt-column",
        action="append",
        metavar="NAME",
        help="where the prompt is; repeat it to join several columns",
    )
    add("--completion-column", metavar="NAME", help="where the answer to that prompt is")
    add("--tokenizer", metavar="NAME", help="a name or folder for AutoTokenizer; reads text")
    add("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the tokenizer's")
    add(
        "--train-on",
        choices=get_args(TrainOn),
        default="auto",
        help="every token but a prompt's (auto, the default), or the assistant's turns alone",
    )
    add("--num-proc", type=int, metavar="N", help="processes that tokenise (default: the cores)")
    add("--show", type=int, default=0, metavar="N", help="print N documents with their targets")
    add("--out", type=Path, metavar="DIR", help="write the packs there, as Parquet")
    add("--plot", type=Path, metavar="FILE", help="draw padded and packed rows")
    add("--overwrite", action="store_true", help="replace an earlier --out or --plot")
    add("--json", action="store_true", help="print the report as JSON")
    add("--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    notes: list[str] = []
    shown: list[dict[str, str]] = []

    def warn(text: str) -> None:
        notes.append(text)
        cli.warn("pack", text)

    def show_document(document: ShownDocument) -> None:
        text = show.marked(document, encoder and encoder.tokenizer)
        shown.append({"where": document.where, "text": text})
        if not arguments.json:
            print(f"{show.heading(document, arguments.capacity)}\n{text}\n")

    encoder, choice = _encoder(arguments), _choice(arguments)
    reading = Reading(choice.wanted(tokenises=encoder is not None), warn)
    sources = find_sources(arguments.data, reading, arguments.split, arguments.subset)
    _check_outputs(arguments, [Path(source.name) for source in sources])
    with contextlib.ExitStack() as stack:
        stack.enter_context(_stopping_cleanly())
        out, picture = (stack.enter_context(staged(x)) for x in (arguments.out, arguments.plot))
        spool = stack.enter_context(out.with_name("tokens").open("w+b")) if out else None
        limits, only_chats = (arguments.capacity, arguments.overlong), bool(arguments.chat_template)
        reader = BatchReader(encoder, *limits, keeps_tokens=out is not None, only_chats=only_chats)
        corpus = Corpus(reader, choice, spool, warn)
        processes = arguments.num_proc or default_processes()
        with _progress(arguments, "Reading", " rows") as advance:
            corpus.read(sources, processes, advance, arguments.show, show_document)
        for text in omissions.describe(corpus.counts):
            warn(text)
        packs = pack(corpus.lengths, arguments.capacity, **_options(arguments))
        if not packs:
            raise ValueError(f"every document is over the capacity of {arguments.capacity}")
        report = make_report(corpus, packs) | {"warnings": notes}
        report |= {"shown": shown} if arguments.show else {}
        if out is not None:
            from packattn.packing.files.parquet import write_parquet

            out.mkdir()
            with _progress(arguments, "Writing", " packs", len(packs)) as advance:
                write_parquet(out, corpus, packs, advance)
        if picture is not None:
            from packattn.packing.files.plot import plot

            plot(picture, packs)
        _check_outputs(arguments, [])  # again, since the run may have been long
    print(json.dumps(report, indent=2) if arguments.json else describe(report))
    return 0


def _encoder(arguments: argparse.Namespace) -> Encoder | None:
    if arguments.tokenizer is None:
        return None
    template = arguments.chat_template and read_template(arguments.chat_template)
    transformers = need("transformers", "--tokenizer", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    return Encoder(tokenizer, arguments.train_on)


def _choice(arguments: argparse.Namespace) -> ColumnChoice:
    column, completion = (x and normal(x) for x in (arguments.column, arguments.completion_column))
    prefers_chats = arguments.train_on == "assistant" or arguments.chat_template is not None
    prompt = tuple(map(normal, arguments.prompt_column or ()))
    return ColumnChoice(column, prompt, completion, prefers_chats)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("algorithm", "max_documents", "overlong", "seed")
    return {name: getattr(arguments, name) for name in names}


def _check(arguments: argparse.Namespace) -> None:
    """Everything that can fail before the data is read."""
    given = [name for name in _NEED_A_TOKENIZER if getattr(arguments, name) is not None]
    given += ["train_on"] * (arguments.train_on != "auto")
    if given and arguments.tokenizer is None:
        raise ValueError(f"--{given[0].replace('_', '-')} applies to text, so it needs --tokenizer")
    if (arguments.prompt_column is None) != (arguments.completion_column is None):
        raise ValueError("--prompt-column and --completion-column go together")
    if arguments.column and arguments.completion_column:
        raise ValueError("give --column for a whole document, or a prompt and a completion")
    check_integer(arguments.show, "--show", least=0)
    check_integer(1 if arguments.num_proc is None else arguments.num_proc, "--num-proc")
    if arguments.out is not None:
        need("pyarrow", "--out")
    pack([], arguments.capacity, **_options(arguments))
    if arguments.plot is not None:
        need("matplotlib", "--plot", "plot")
        from packattn.packing.files.plot import formats

        if arguments.plot.suffix[1:].lower() not in formats():
            raise ValueError(f"--plot must end in one of {', '.join(formats())}")
    for output in filter(None, [arguments.out, arguments.plot]):
        clear_abandoned(output)
    _check_outputs(arguments, arguments.data)


def _check_outputs(arguments: argparse.Namespace, inputs: list[Path]) -> None:
    out, picture = arguments.out, arguments.plot
    if picture is not None and picture.exists() and not (arguments.overwrite and picture.is_file()):
        raise ValueError(f"{picture} exists; --overwrite replaces a file")
    if out is None:
        return
    for path in filter(None, [*inputs, picture, Path.cwd()]):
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
def _progress(
    arguments: argparse.Namespace, what: str, unit: str, total: int | None = None
) -> Iterator[Callable[[int], object]]:
    if arguments.quiet or importlib.util.find_spec("tqdm") is None:  # the `data` extra has it
        yield lambda count: None
        return
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(desc=what, total=total, unit=unit, mininterval=interval) as bar:
        yield bar.update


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
