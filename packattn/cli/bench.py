"""`packattn bench`: forward and backward, beside every peer that is installed."""

from __future__ import annotations

import argparse
import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from packattn import cli, devices
from packattn.bench import options, packs, plot, results, runner, table, workloads
from packattn.bench.case import Case
from packattn.bench.contenders import CONTENDERS, SLOW_TO_COMPILE, backend_of, is_ours, suited_to
from packattn.bench.models import DEFAULT_MODELS, MODELS
from packattn.bench.processes import BenchmarkSettings
from packattn.packing.files.histogram import read_histogram

_QUICK_WORKLOADS = ("sst2", "gsm8k", "wikipedia")
_GQA_GROUP = 4
_TIME_LIMIT, _COMPILE_LIMIT = 120, 900
_MQA_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "type": options.count, "metavar": "N"}
    add = parser.add_argument
    # fmt: off
    add("--quick", action="store_true", help="smaller defaults, which end within a minute on a CPU")
    add("--workloads", nargs="+", metavar="NAME",
        help=f"{packs.NAMES}, which is a prompt of 2,048 tokens with 16 responses of 256")
    add("--lengths", type=Path, metavar="FILE",
        help="draw a pack from your own lengths or token ids, as `packattn pack` reads them")
    add("--model", nargs="+", type=options.model, metavar="NAME",
        help=f"take the heads and head dim of these (default: {' '.join(DEFAULT_MODELS)}). "
             f"Also {', '.join(name for name in MODELS if name not in DEFAULT_MODELS)}")
    add("--tokens", **many, help="in a pack (default: 4096 16384 on a GPU, else 2048; "
                                 "with the next three flags, 16384 on a GPU, else 4096)")
    add("--heads", type=options.count, metavar="N",
        help="in place of --model, every combination of this and the next two flags "
             "(default: 32 on a GPU, else 8)")
    add("--kv-heads", **many, help="default: as many as the heads, and a quarter of that for GQA")
    add("--head-dims", "--head-sizes", **many, help="default: 64 128")
    add("--shapes", nargs="+", type=options.shape, metavar="SHAPE",
        help="in place of those five: heads/KV heads x head dim @ tokens, as in 32/8x128@16384")
    add("--dtype", choices=options.DTYPES, help="default: bfloat16 on a GPU, else float32")
    add("--non-causal", action="store_true", help="let a query see all of its document")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME",
        help=f"{', '.join(CONTENDERS)} (default: those that suit the workloads)")
    devices.add_argument(parser)
    add("--seconds", type=options.seconds, metavar="S",
        help="for each case, in equal shares for its contenders (default: 4 on a GPU, else 1.5)")
    add("--isolate", action="store_true",
        help="give each contender a process of its own, as is always done on a GPU")
    add("--time-limit", type=options.time_limit, metavar="S",
        help=f"drop a contender if one round on one case takes longer (default: {_TIME_LIMIT})")
    add("--compile-limit", type=options.time_limit, metavar="S",
        help=f"drop one that takes longer to start or to compile (default: {_COMPILE_LIMIT})")
    add("--build", action="store_true",
        help="build the CUDA kernels if they are missing, while the other contenders compile")
    add("--seed", type=int, default=0, metavar="N", help="of the lengths that are drawn")
    add("--json", type=Path, metavar="FILE", help="write the results, hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw the results; needs matplotlib")
    # fmt: on


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if one of packattn's backends was wrong or failed, or if nothing was timed."""
    device = devices.resolve(arguments.device)
    cases = choose_cases(arguments, device)
    names = arguments.contenders or [
        name for name in suited_to(cases) if not (arguments.quick and name in SLOW_TO_COMPILE)
    ]
    settings = _settings(arguments, device, names)
    if arguments.json:
        results.require_writable(arguments.json)
    if arguments.plot:
        plot.require_drawable(arguments.plot)

    result = results.start("attention", "measured", device)
    print(results.describe(result), flush=True)
    bench = runner.Benchmark(cases, {name: CONTENDERS[name] for name in names}, settings)
    result.update(seed=arguments.seed, ceilings=None, warm_up_seconds=bench.warm_up_seconds)
    records: list[dict[str, Any]] = []
    printed = 0
    with contextlib.closing(bench.steps()) as steps:
        for _ in steps:
            if bench.ceilings and not result["ceilings"]:
                result["ceilings"] = bench.ceilings._asdict()
                print(
                    f"Ceilings: {table.figure(bench.ceilings.bytes_per_second / 1e9)} GB/s "
                    f"copying, {table.flop_rate(bench.ceilings.flops_per_second)} "
                    f"multiplying.\n{table.LEGEND}"
                )
                if any(case.has_trees for case in cases):
                    print(table.TREE_LEGEND)
            records = [bench.record(index) for index in range(len(cases))]
            if arguments.json:  # each time, so that a run that is cut short keeps what it has
                begun = [record for record in records if record["contenders"]]
                results.write(arguments.json, result | {"cases": begun})
            while printed < len(cases) and bench.is_finished(printed):
                print(f"\n{table.case_table(records[printed])}", flush=True)
                printed += 1

    sections = table.absences(records), table.summary(records), table.tree_summary(records)
    for section in filter(None, sections):
        print(f"\n{section}")
    if not any(map(table.timed, records)):
        return 1
    if arguments.plot:
        plot.draw(result | {"cases": records}, arguments.plot)
    return any(
        is_ours(name) and row["status"] in ("wrong", "failed")
        for record in records
        for name, row in record["contenders"].items()
    )


def _settings(
    arguments: argparse.Namespace, device: torch.device, names: list[str]
) -> BenchmarkSettings:
    on_gpu = device.type == "cuda"
    isolate = on_gpu or arguments.isolate
    if not isolate and (arguments.time_limit or arguments.compile_limit):
        raise ValueError(f"on {device}, --time-limit and --compile-limit need --isolate")
    if arguments.build and not (on_gpu and "cuda" in map(backend_of, names)):
        raise ValueError("--build needs a GPU, and packattn-cuda among the contenders")
    return BenchmarkSettings(
        seconds=(4.0 if on_gpu else 1.5) if arguments.seconds is None else arguments.seconds,
        isolate=isolate,
        time_limit=arguments.time_limit or _TIME_LIMIT,
        compile_limit=arguments.compile_limit or _COMPILE_LIMIT,
        build=arguments.build,
    )


def choose_cases(arguments: argparse.Namespace, device: torch.device) -> list[Case]:
    """Every combination of what was asked for, with defaults that suit the device for the rest."""
    on_gpu = device.type == "cuda"
    dtype = options.DTYPES[arguments.dtype] if arguments.dtype else options.default_dtype(device)

    def case(pack: packs.WorkloadPack, shape: options.CaseShape) -> Case:
        return Case(
            pack.workload, pack.lengths, parents=pack.parents, heads=shape.heads,
            kv_heads=shape.kv_heads, head_dim=shape.head_dim, dtype=dtype, device=device,
            causal=not arguments.non_causal, model=shape.model,
        )  # fmt: skip

    def cases_of(shapes: list[options.CaseShape]) -> list[Case]:
        drawn = {tokens: _packs(arguments, tokens) for tokens in {s.tokens for s in shapes}}
        return [case(pack, shape) for shape in shapes for pack in drawn[shape.tokens]]

    has_heads = arguments.heads or arguments.kv_heads or arguments.head_dims
    if arguments.shapes:
        if arguments.model or arguments.tokens or has_heads:
            raise ValueError(
                "--shapes replaces --model, --tokens, --heads, --kv-heads and --head-dims"
            )
        return cases_of(arguments.shapes)
    if not has_heads:
        return cases_of(_model_shapes(arguments, on_gpu))
    if arguments.model:
        raise ValueError("--model replaces --heads, --kv-heads and --head-dims")
    shapes = _combined_shapes(arguments, on_gpu)
    cases = cases_of(shapes)
    narrowed = arguments.workloads or arguments.lengths or arguments.tokens or arguments.kv_heads
    if not (arguments.quick or narrowed):
        # Few tokens and one KV head: the least parallelism that a backward is likely to meet.
        pack = packs.named("gsm8k", _MQA_TOKENS, arguments.seed)
        cases.append(case(pack, shapes[-1]._replace(kv_heads=1, tokens=_MQA_TOKENS)))
    return cases


def _model_shapes(arguments: argparse.Namespace, on_gpu: bool) -> list[options.CaseShape]:
    names: Sequence[str] = DEFAULT_MODELS
    totals = [4096, 16384] if on_gpu else [2048]
    if arguments.quick:  # a large model and a small one, or on a CPU the two small ones
        names, totals = (names[::2], [16384]) if on_gpu else (names[2:], [1024])
    combinations = itertools.product(arguments.model or names, arguments.tokens or totals)
    return [options.CaseShape(*MODELS[name], total, name) for name, total in combinations]


def _combined_shapes(arguments: argparse.Namespace, on_gpu: bool) -> list[options.CaseShape]:
    quick, heads = arguments.quick, arguments.heads or (32 if on_gpu else 8)
    head_dims = arguments.head_dims or ([128 if on_gpu else 64] if quick else [64, 128])
    kv_heads = arguments.kv_heads or (
        [heads] if heads % _GQA_GROUP else [heads, heads // _GQA_GROUP]
    )
    totals = arguments.tokens or [16384 if on_gpu else 1024 if quick else 4096]
    combinations = itertools.product(head_dims, kv_heads, totals)
    return [options.CaseShape(heads, kv, dim, total) for dim, kv, total in combinations]


def _packs(arguments: argparse.Namespace, tokens: int) -> list[packs.WorkloadPack]:
    fixed = [f"fixed-{length}" for length in workloads.FIXED_LENGTHS if length <= tokens]
    default = _QUICK_WORKLOADS if arguments.quick else (*workloads.QUANTILES, "skewed", *fixed)
    names = arguments.workloads or (() if arguments.lengths else default)
    drawn = [packs.named(name, tokens, arguments.seed) for name in names]
    if arguments.lengths:
        histogram = read_histogram(arguments.lengths, partial(cli.warn, "bench"))
        lengths = workloads.draw_from(histogram, tokens, arguments.seed)
        drawn.append(packs.WorkloadPack(arguments.lengths.name, tuple(lengths)))
    return drawn
