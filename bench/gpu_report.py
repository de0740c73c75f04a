"""Everything that needs a real GPU, in stages, into one file to commit under bench/results/.

    make gpu-report OUT=folder DEADLINE=540
    make gpu-report ARGS="--stages check contract-cuda"
    python -m bench.gpu_report --table bench/results/REPORT.json

The report is written after each result. A later run on the same code does what is left.
"""

# ruff: noqa: E402
from __future__ import annotations

import time

START = time.monotonic()  # the deadline covers the imports, which are slow on a fresh machine

import argparse
import re
import shutil
import signal
import sys
from pathlib import Path

import torch

from bench.report import definitions, headline, saved
from bench.report.runner import StageRunner
from packattn import devices
from packattn.bench import options, results

_STOPPING_SECONDS = 3.0  # before the deadline, to end the stages and to save


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    # fmt: off
    add("--stages", nargs="+", type=_stages, metavar="NAME",
        help=f"run these, finished or not. `check` is every check-*. {', '.join(_stage_names())}")
    add("--folder", type=Path, help="for the report, log and tuning (default: bench/results)")
    add("--output", type=Path, metavar="FILE",
        help="the report, within --folder if that is given (default: named for the GPU)")
    add("--resume", type=Path, metavar="FILE", help="continue this report (default: the output)")
    add("--deadline", type=options.time_limit, metavar="S", help="end within this many seconds")
    add("--limit", type=options.time_limit, metavar="S", help="for each stage, in place of its own")
    add("--tune-budget", type=options.time_limit, metavar="S",
        help=f"for `packattn tune` (default: {definitions.TUNE_BUDGET:g})")
    add("--commit", help="to record, where the tree has no .git")
    add("--table", type=Path, metavar="FILE", help="only print this report's headline, as Markdown")
    # fmt: on
    arguments = parser.parse_args(argv)
    if arguments.table and sum(value is not None for value in vars(arguments).values()) > 1:
        parser.error("--table runs nothing, so it takes no other option")
    return arguments


def _stage_names() -> list[str]:
    return list(definitions.stages(arch=None))


def _stages(word: str) -> list[str]:
    names = [name for name in _stage_names() if f"{name}-".startswith(f"{word}-")]
    if not names:
        raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(_stage_names())}")
    return names


def _destination(arguments: argparse.Namespace, report: saved.GpuReport) -> Path:
    model = report["hardware"].get("gpu", {}).get("name")
    name = re.sub(r"\W+", "-", model or "rehearsal").lower() + ".json"
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    default = saved.ROOT / "bench" / "results" if model and not arguments.output else Path()
    path: Path = (arguments.folder or default) / (arguments.output or name)
    if path.suffix == ".log":
        raise ValueError(f"{path} is where the log goes; end the report's name in .json")
    results.require_writable(path)
    return path


def _continue(report: saved.GpuReport, path: Path, resume: Path | None) -> None:
    """Take over the earlier report's stages and log, unless they measured other code."""
    source, log = resume or path, path.with_suffix(".log")
    earlier = results.read(source) if resume or path.exists() else None
    if earlier and (reason := saved.why_not_continued(earlier, report)):
        if resume:
            raise ValueError(f"cannot continue {resume}: {reason}")
        print(f"Starting {path} afresh: {reason}")
        earlier = None
    if earlier:
        report.update(stages=earlier["stages"], commit=report["commit"] or earlier["commit"])
    if not (earlier and source.with_suffix(".log").exists()):
        log.write_text("")
    elif source.resolve() != path.resolve():
        shutil.copyfile(source.with_suffix(".log"), log)


def run(arguments: argparse.Namespace, start: float) -> int:
    """1 if a stage failed. The deadline is no failure, and a signal gives 128 plus its number."""
    device = torch.device(devices.default_name(), 0)
    kind = "gpu report" if device.type == "cuda" else "rehearsal"
    report = results.start(kind, "measured", device)
    report.update(commit=arguments.commit or report["commit"], sources=saved.sources_digest())
    report["stages"] = {}
    path = _destination(arguments, report)
    _continue(report, path, arguments.resume)
    caught: list[int] = []

    def why_stop() -> str | None:
        if caught:
            return signal.Signals(caught[0]).name
        spent = time.monotonic() - start + _STOPPING_SECONDS
        return "the deadline" if arguments.deadline and spent > arguments.deadline else None

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        with path.with_suffix(".log").open("a") as log:
            budget = arguments.tune_budget or definitions.TUNE_BUDGET
            runner = StageRunner(report, path, log, limit=arguments.limit, tune_budget=budget)
            runner.say(results.describe(report))
            if kind == "rehearsal":
                runner.say("There is no GPU, so this is a rehearsal.")
            names = runner.choose([name for found in arguments.stages or () for name in found])
            if reason := runner.run(names, why_stop):
                runner.say(f"Stopped by {reason}. A later run does the rest.")
            runner.say(f"Wrote {path}")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    records = (report["stages"].get(name, {}) for name in names)
    failed = any(record.get("status") in saved.FAULTS for record in records)
    return 128 + caught[0] if caught else int(failed)


def main(argv: list[str] | None = None, start: float | None = None) -> int:
    arguments = parse(argv)
    try:
        if arguments.table:
            print(headline.markdown(results.read(arguments.table)))
            return 0
        return run(arguments, start or time.monotonic())
    except (ValueError, OSError) as error:
        print(f"gpu_report: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(start=START))
