"""Updates the counts in bench/results/, their tables in docs/benchmarks.md, and their plot.

    python -m bench.counts_docs                    # counts both of our backends again
    python -m bench.counts_docs --recount triton   # or any of cuda, triton and peer, or none

FlashAttention is pinned, so its stored counts stay unless they are asked for or missing.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench import cases, counts, counts_plot
from bench.contenders import PEERS
from packattn import tables
from packattn.bench import results
from packattn.bench.workloads import LONG_SETS, QUANTILES, SHORT_SETS

_ROOT = Path(__file__).parents[1]
_ARCHS = "sm_80", "sm_90"
_TOKENS = 4096
_NO_GQA = "4/4x128"
_FEW_HEADS = "8/2x128"  # for longer documents, on which a model's heads take minutes to emulate
_COLUMNS = {
    "bytes_touched": "Bytes touched",
    "bytes_requested": "Bytes requested",
    "tensor_flops": "Tensor FLOPs",
    "machine_instructions": "Machine instructions",
}

Result = dict[str, Any]


def _path(arch: str) -> Path:
    return _ROOT / "bench" / "results" / f"counts-{arch}.json"


def _shape(case: dict[str, Any]) -> str:
    return f"{case['heads']}/{case['kv_heads']}x{case['head_size']}"


def _start(arch: str, recount: Collection[str], pool: Executor) -> Result:
    """A result, with a `Future` for each count that is yet to be made."""
    result = counts.start_result(arch, PEERS[arch])
    earlier = results.read(_path(arch)) if _path(arch).exists() else result
    stored = earlier["cases"] if earlier["flash_attn"] == result["flash_attn"] else []
    for workload in QUANTILES:
        roles = {"peer": PEERS[arch], "cuda": counts_plot.our_cuda(workload), "triton": "triton"}
        for shape in _NO_GQA, *(cases.SHAPES if workload in SHORT_SETS else [_FEW_HEADS]):
            case = cases.make_case(workload, _TOKENS, shape)
            summary = case.summary()
            same = (x["contenders"] for x in stored if summary.items() <= x.items())
            found: dict[str, Any] = next(same, {})
            for role, name in roles.items():
                if role in recount or name not in found:
                    found[name] = pool.submit(counts.record, name, case, arch)
            result["cases"].append(summary | {"contenders": found})
    return result


def _finish(result: Result) -> None:
    for case in result["cases"]:
        for name, found in case["contenders"].items():
            if isinstance(found, Future):
                case["contenders"][name] = found.result()
                print(result["arch"], case["workload"], _shape(case), name, flush=True)
    results.write(_path(result["arch"]), result)


def _span(values: Iterable[float], digits: int = 2) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{x:.{digits}f}" for x in (ordered[0], ordered[-1])))


def _ratios(group: Iterable[dict[str, Any]], ours: str, peer: str, count: str) -> str:
    return _span(x["contenders"][ours][count] / x["contenders"][peer][count] for x in group)


def table(result: Result) -> str:
    """A row for each pack and shape, but one for all the models' shapes."""
    groups, peer = defaultdict(list), counts_plot.peer(result)
    for case in result["cases"]:
        shape = "The models'" if _shape(case) in cases.SHAPES else _shape(case)
        groups[case["workload"], shape].append(case)
    rows = [["Lengths", "Shape", *_COLUMNS.values(), "Launches: `cuda` / `triton` / theirs"]]
    for (workload, shape), group in groups.items():
        ours = counts_plot.our_cuda(workload), "triton"
        launches = (
            _span((x["contenders"][n]["launches"] for x in group), 0) for n in (*ours, peer)
        )
        ratios = (" / ".join(_ratios(group, n, peer, count) for n in ours) for count in _COLUMNS)
        name = f"`{workload}`" + r"\*" * (workload in LONG_SETS)
        rows.append([name, shape, *ratios, " / ".join(launches)])
    return tables.markdown(rows)


def _rewrite_table(page: Path, result: Result) -> None:
    place = rf"(^### On {result['arch']}, beside .*\n\n)(?:\|.*\n)+"
    text, found = re.subn(place, lambda m: f"{m[1]}{table(result)}\n", page.read_text(), flags=re.M)
    if found != 1:
        raise ValueError(f"{page} needs one table under `### On {result['arch']}, beside ...`")
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--recount", nargs="*", choices=["cuda", "triton", "peer"], default=["cuda", "triton"])
    add("--jobs", type=int, help="processes; by default, one for each core")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        counted = [_start(arch, arguments.recount, pool) for arch in _ARCHS]
        try:
            for result in counted:
                _finish(result)
        finally:
            pool.shutdown(cancel_futures=True)
    counts_plot.draw(counted, _ROOT / "docs" / "counts.svg")
    for result in counted:
        _rewrite_table(_ROOT / "docs" / "benchmarks.md", result)
        short = [case for case in result["cases"] if case["workload"] in SHORT_SETS]
        touched, flops = (
            _ratios(short, "cuda", counts_plot.peer(result), count)
            for count in ("bytes_touched", "tensor_flops")
        )
        print(f"For the README: on {result['arch']}, {touched} of the bytes, {flops} of the FLOPs")


if __name__ == "__main__":
    main()
