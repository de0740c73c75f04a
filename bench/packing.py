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

from packattn.bench.workloads import draw, read_histogram
from packattn.packing import pack

SPEEDUP_OVER_LIGHTBINPACK = 3
MOST_BYTES = 10**9
MOST_SECONDS = 10


class Case(NamedTuple):
    source: Path | str
    documents: int | None  # None is the whole histogram
    capacity: int


class Result(NamedTuple):
    packs: int
    efficiency: float
    seconds: float
    peak_bytes: int  # of the whole process, with torch and the input


def lengths_of(case: Case) -> Any:
    generator = np.random.default_rng(0)
    if isinstance(case.source, Path):
        histogram = read_histogram(case.source)
        pool = np.repeat(np.array(list(histogram), np.int32), list(histogram.values()))
    else:
        pool = np.array(draw(case.source, 200_000_000), np.int32)
    generator.shuffle(pool)
    lengths = pool if case.documents is None else generator.choice(pool, case.documents)
    return np.minimum(lengths, case.capacity, out=lengths)


# Each contender turns the lengths into its own kind of input, which is not timed.


def ours(algorithm: Any, lengths: Any, capacity: int) -> Callable[[], Any]:
    return lambda: pack(lengths, capacity, algorithm=algorithm)


def lightbinpack(lengths: Any, capacity: int) -> Callable[[], Any]:
    from lightbinpack import obfd

    return partial(obfd, lengths.tolist(), capacity)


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


def measure(name: str, case: Case, repeats: int) -> Result:
    lengths = lengths_of(case)
    run, seconds = CONTENDERS[name](lengths, case.capacity), []
    for _ in range(repeats):
        start = time.process_time()
        packs = run()
        seconds.append(time.process_time() - start)
        count = len(packs)
        del packs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    efficiency = lengths.sum(dtype=np.int64) / (count * case.capacity)
    return Result(count, efficiency, min(seconds), peak * (1 if sys.platform == "darwin" else 1024))


def compare(case: Case, repeats: int, with_trl: bool) -> dict[str, Result]:
    name = getattr(case.source, "name", case.source)
    print(f"\n{name}, {f'{case.documents:,}' if case.documents else 'all'} at {case.capacity:,}")
    results = {}
    for name in CONTENDERS:
        package = name.split()[0]
        if package == "trl" and not with_trl:
            continue
        if importlib.util.find_spec(package) is None:
            print(f"  {name:<18} not installed")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = 1 if package == "trl" else repeats
            result = results[name] = process.submit(measure, name, case, times).result()
        print(
            f"  {name:<18} {result.packs:>10,} packs  {result.efficiency:7.2%} full  "
            f"{result.seconds:6.2f} s  {result.peak_bytes / 1e9:5.2f} GB",
            flush=True,
        )
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histogram", type=Path, help="of lengths up to 512")
    parser.add_argument("--long-tailed", type=Path, help="a histogram for the large capacities")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts; TRL runs once")
    arguments = parser.parse_args()
    short, long = arguments.histogram or "wikipedia", arguments.long_tailed or "r1"
    print(f"{platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}")

    whole = Case(short, None if arguments.histogram else 16_000_000, 512)
    results = compare(whole, arguments.repeats, with_trl=False)
    best, peer = results["packattn best"], results.get("lightbinpack obfd")
    speedup = peer.seconds / best.seconds if peer else float("nan")
    targets = {
        f"{speedup:.1f} times as fast as lightbinpack": speedup >= SPEEDUP_OVER_LIGHTBINPACK,
        f"{best.peak_bytes / 1e9:.2f} GB at the peak": best.peak_bytes < MOST_BYTES,
    }
    compare(Case(short, 1_000_000, 512), arguments.repeats, with_trl=True)
    for capacity in (8192, 131_072):
        results = compare(Case(long, 1_000_000, capacity), arguments.repeats, with_trl=False)
        seconds = results["packattn best"].seconds
        targets[f"{seconds:.1f} s at capacity {capacity:,}"] = seconds <= MOST_SECONDS
    compare(Case(long, 100_000, 131_072), arguments.repeats, with_trl=True)

    print()
    for what, met in targets.items():
        print(f"{'met' if met else 'MISSED':<7}{what}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
