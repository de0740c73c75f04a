"""`packattn bench`: forward and backward, beside every peer that is installed."""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import torch

from packattn.bench import options, plot, results, runner, table, workloads
from packattn.bench.case import Case
from packattn.bench.ceilings import measure_ceilings
from packattn.bench.contenders import CONTENDERS, SLOW_TO_COMPILE, is_ours

_QUICK_WORKLOADS = ("sst2", "gsm8k", "wikipedia")
_GROUP = 4
_SINGLE_KEY_HEAD_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "type": options.count, "metavar": "N"}
    add = parser.add_argument
    # fmt: off
    add("--quick", action="store_true", help="smaller defaults, which end within a minute on a CPU")
    add("--workloads", nargs="+", metavar="NAME",
        help=f"{', '.join(workloads.QUANTILES)}, skewed, or fixed-N for documents of N tokens")
    add("--lengths", type=Path, metavar="FILE",
        help="draw a pack from your own lengths: a JSON list, or lines of length or length,count")
    add("--tokens", **many, help="in a pack (default: 16384 on a GPU, else 4096)")
    add("--heads", type=options.count, metavar="N", help="default: 32 on a GPU, else 8")
    add("--kv-heads", **many, help="default: as many as the heads, and a quarter of that")
    add("--head-sizes", **many, help="default: 64 128")
    add("--dtype", choices=options.DTYPES, help="default: bfloat16 on a GPU, else float32")
    add("--non-causal", action="store_true", help="let a query see all of its document")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    add("--device", help="cpu, cuda, cuda:N or mps (default: cuda if there is one, else cpu)")
    add("--seconds", type=options.seconds, default=1.5, metavar="S",
        help="time each case for about this long, and for at least five rounds (default: 1.5)")
    add("--seed", type=int, default=0, metavar="N", help="of the lengths that are drawn")
    add("--json", type=Path, metavar="FILE", help="write the results, hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw the results; needs matplotlib")
    # fmt: on


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if one of packattn's backends was wrong or failed, or if nothing was timed."""
    device = options.choose_device(arguments.device)
    cases = choose_cases(arguments, device)
    names = arguments.contenders or [
        name for name in CONTENDERS if not (arguments.quick and name in SLOW_TO_COMPILE)
    ]
    if arguments.json:
        results.require_writable(arguments.json)
    if arguments.plot:
        plot.require_drawable(arguments.plot)

    result = results.start("attention", "measured", device)
    ceilings = measure_ceilings(device, cases[0].dtype)
    records: list[dict[str, Any]] = []
    result.update(seed=arguments.seed, ceilings=ceilings._asdict(), cases=records)
    print(results.describe(result))
    print(
        f"Ceilings: {table.figure(ceilings.bytes_per_second / 1e9)} GB/s copying, "
        f"{table.figure(ceilings.flops_per_second / 1e12)} TFLOP/s multiplying.\n{table.LEGEND}"
    )
    contenders = {name: CONTENDERS[name] for name in names}
    for case in cases:
        try:
            records.append(runner.run_case(case, contenders, ceilings, arguments.seconds))
        except runner.DeviceLost as error:
            print(f"packattn bench: error: {error}", file=sys.stderr)
            return 1
        print(f"\n{table.case_table(records[-1])}", flush=True)
        if arguments.json:  # after each case, so that a run that is cut short keeps what it has
            results.write(arguments.json, result)

    for section in filter(None, (table.absences(records), table.summary(records))):
        print(f"\n{section}")
    if not any(map(table.timed, records)):
        return 1
    if arguments.plot:
        plot.draw(result, arguments.plot)
    return any(
        is_ours(name) and row["status"] in ("wrong", "failed")
        for record in records
        for name, row in record["contenders"].items()
    )


def choose_cases(arguments: argparse.Namespace, device: torch.device) -> list[Case]:
    """Every combination of what was asked for, with defaults that suit the device for the rest."""
    on_gpu, quick = device.type == "cuda", arguments.quick
    dtype = options.DTYPES[arguments.dtype] if arguments.dtype else options.default_dtype(device)
    heads = arguments.heads or (32 if on_gpu else 8)
    sizes = arguments.head_sizes or ([128 if on_gpu else 64] if quick else [64, 128])
    kv_heads = arguments.kv_heads or ([heads] if heads % _GROUP else [heads, heads // _GROUP])
    totals = arguments.tokens or [16384 if on_gpu else 1024 if quick else 4096]

    def case(name: str, lengths: list[int], kv: int, size: int) -> Case:
        return Case(name, tuple(lengths), heads, kv, size, dtype, device, not arguments.non_causal)

    packs = [pack for tokens in totals for pack in _packs(arguments, tokens)]
    combinations = itertools.product(sizes, kv_heads, packs)
    cases = [case(name, lengths, kv, size) for size, kv, (name, lengths) in combinations]
    narrowed = arguments.workloads or arguments.lengths or arguments.tokens or arguments.kv_heads
    if not (quick or narrowed):
        # Few tokens and one key head: the least parallelism that a backward is likely to meet.
        lengths = workloads.draw("gsm8k", _SINGLE_KEY_HEAD_TOKENS, arguments.seed)
        cases.append(case("gsm8k", lengths, 1, sizes[-1]))
    return cases


def _packs(arguments: argparse.Namespace, tokens: int) -> list[tuple[str, list[int]]]:
    fixed = [f"fixed-{length}" for length in workloads.FIXED_LENGTHS if length <= tokens]
    default = _QUICK_WORKLOADS if arguments.quick else (*workloads.QUANTILES, "skewed", *fixed)
    names = arguments.workloads or (() if arguments.lengths else default)
    packs = [(name, workloads.lengths_of(name, tokens, arguments.seed)) for name in names]
    if arguments.lengths:
        histogram = workloads.read_histogram(arguments.lengths)
        packs.append(
            (arguments.lengths.name, workloads.draw_from(histogram, tokens, arguments.seed))
        )
    return packs
