"""Packers side by side: packs needed, CPU time and peak memory.

    python -m bench.packing [--histogram wikipedia.csv] [--long-tailed reasoning.csv]

Each run has a process of its own. A histogram is lines of `length,count`; without one, lengths are
drawn from the built-in distribution of the same name. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packattn import tables
from packattn.bench.workloads import draw
from packattn.packing import pack
from packattn.packing.files.histogram import read_histogram

SPEEDUP_OVER_LIGHTBINPACK = 3
MAX_BYTES = 10**9
MAX_SECONDS = 10
_WIDTHS = (17, 16, 12, 8, 8)


class PackingProblem(NamedTuple):
    source: Path | str
    documents: int | None  # None is the whole histogram
    capacity: int


class PackerFigures(NamedTuple):
    packs: int
    efficiency: float
    seconds: float
    peak_bytes: int  # of the whole process, with torch and the input


def lengths_of(problem: PackingProblem) -> Any:
    generator = np.random.default_rng(0)
    if isinstance(problem.source, Path):
        histogram = read_histogram(problem.source)
        pool = np.repeat(np.array(list(histogram), np.int32), list(histogram.values()))
    else:
        pool = np.array(draw(problem.source, 200_000_000), np.int32)
    generator.shuffle(pool)
    lengths = pool if problem.documents is None else generator.choice(pool, problem.documents)
    return np.minimum(lengths, problem.capacity, out=lengths)


# Each contender turns the lengths into its own kind of input, which is not timed.


def ours(algorithm: Any, lengths: Any, capacity: int) -> Callable[[], Any]:
    return lambda: pack(lengths, capacity, algorithm=algorithm)


def lightbinpack(lengths: Any, capacity: int) -> Callable[[], Any]:
    return partial(importlib.import_module("lightbinpack").obfd, lengths.tolist(), capacity)


def trl(lengths: Any, capacity: int) -> Callable[[], Any]:
    """It moves the tokens too, so they are one byte each here."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    ids = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    data = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="bench")
    return partial(pack_dataset, data, capacity, "bfd")


CONTENDERS: dict[str, Callable[[Any, int], Callable[[], Any]]] = {
    "packattn best": partial(ours, "best"),
    "packattn lpfhp": partial(ours, "lpfhp"),
    "lightbinpack obfd": lightbinpack,
    "trl bfd": trl,
}


def measure(name: str, problem: PackingProblem, repeats: int) -> PackerFigures:
    lengths = lengths_of(problem)
    run, seconds = CONTENDERS[name](lengths, problem.capacity), []
    for _ in range(repeats):
        start = time.process_time()
        packs = run()
        seconds.append(time.process_time() - start)
        count = len(packs)
        del packs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    efficiency = lengths.sum(dtype=np.int64) / (count * problem.capacity)
    return PackerFigures(
        count, efficiency, min(seconds), peak * (1 if sys.platform == "darwin" else 1024)
    )


def compare(problem: PackingProblem, repeats: int, with_trl: bool) -> dict[str, PackerFigures]:
    name = getattr(problem.source, "name", problem.source)
    documents = f"{problem.documents:,}" if problem.documents else "all"
    print(f"\n{name}, {documents} at {problem.capacity:,}")
    results = {}
    for name in CONTENDERS:
        package = name.split()[0]
        if package == "trl" and not with_trl:
            continue
        if importlib.util.find_spec(package) is None:
            print(tables.row([name, "not installed"], _WIDTHS, indent=2))
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = 1 if package == "trl" else repeats
            result = results[name] = process.submit(measure, name, problem, times).result()
        cells = [name, f"{result.packs:,} packs", f"{result.efficiency:.2%} full"]
        cells += [f"{result.seconds:.2f} s", f"{result.peak_bytes / 1e9:.2f} GB"]
        print(tables.row(cells, _WIDTHS, indent=2), flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histogram", type=Path, help="of lengths up to 512")
    parser.add_argument("--long-tailed", type=Path, help="a histogram for the large capacities")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts; TRL runs once")
    arguments = parser.parse_args()
    short, long = arguments.histogram or "wikipedia", arguments.long_tailed or "r1"
    print(f"{platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}")

    whole = PackingProblem(short, None if arguments.histogram else 16_000_000, 512)
    results = compare(whole, arguments.repeats, with_trl=False)
    best, peer = results["packattn best"], results.get("lightbinpack obfd")
    speedup = peer.seconds / best.seconds if peer else float("nan")
    targets = {
        f"{speedup:.1f} times as fast as lightbinpack": speedup >= SPEEDUP_OVER_LIGHTBINPACK,
        f"{best.peak_bytes / 1e9:.2f} GB at the peak": best.peak_bytes < MAX_BYTES,
    }
    compare(PackingProblem(short, 1_000_000, 512), arguments.repeats, with_trl=True)
    for capacity in (8192, 131_072):
        results = compare(
            PackingProblem(long, 1_000_000, capacity), arguments.repeats, with_trl=False
        )
        seconds = results["packattn best"].seconds
        targets[f"{seconds:.1f} s at capacity {capacity:,}"] = seconds <= MAX_SECONDS
    compare(PackingProblem(long, 100_000, 131_072), arguments.repeats, with_trl=True)

    print()
    for what, met in targets.items():
        print(tables.row(["met" if met else "MISSED", what], [6]))
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
