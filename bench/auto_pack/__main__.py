"""A forward and backward of stock models under "sdpa", beside the same with `auto_pack`.

    python -m bench.auto_pack [CASE ...] [--weights random]

The exit status is 1 if a case misses its target, or gives another result with `auto_pack`.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from bench.auto_pack.cases import CASES, ModelSetup
from packattn import devices, tables
from packattn.bench import options, results, timer
from packattn.hf import auto_pack

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


def measure(name: str, setup: ModelSetup, seconds: float) -> dict[str, Any]:
    steps = {}
    for way in ("stock", "auto_pack"):
        torch.manual_seed(0)
        steps[way] = CASES[name].build(setup)
    stats = auto_pack(steps["auto_pack"].target).stats
    expected, actual = (step.run().double() for step in steps.values())  # also the warm-up
    tokens = {key: getattr(stats, key) for key in ("given", "real", "computed", "projected")}
    tasks = {way: step.run for way, step in steps.items()}
    samples = timer.sample(tasks, setup.device, seconds, min_rounds=3, cold=False, eager=True)
    timings = {way: found.timing() for way, found in samples.items()}
    return {
        "case": name,
        "tokens": tokens,
        "seconds": {way: timing._asdict() for way, timing in timings.items()},
        "speed_up": timings["stock"].median / timings["auto_pack"].median,
        "relative_error": float((actual - expected).norm() / expected.norm()),
    }


def verdict(case: dict[str, Any], setup: ModelSetup) -> str:
    target = CASES[case["case"]].target
    if not case["relative_error"] <= _TOLERANCE[setup.dtype]:
        return "WRONG"
    if target is None or setup.weights == "tiny":
        return ""
    return f"meets {target:.2f}" if case["speed_up"] >= target else f"MISSES {target:.2f}"


def row(case: dict[str, Any], setup: ModelSetup) -> list[str]:
    counts = [f"{case['tokens'][key]:,}" for key in ("given", "real", "computed")]
    times = [
        f"{x['median']:.3f} ({x['low']:.3f}-{x['high']:.3f})" for x in case["seconds"].values()
    ]
    figures = f"{case['speed_up']:.2f} x", f"{case['relative_error']:.0e}"
    return [case["case"], *counts, *times, *figures, verdict(case, setup)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all that run")
    parser.add_argument(
        "--weights",
        choices=["pretrained", "random", "tiny"],
        default="pretrained",
        help="random: the same shapes, with no download. tiny: a rehearsal",
    )
    devices.add_argument(parser)
    parser.add_argument("--seconds", type=options.seconds, default=60.0, help="for each case")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    possible = [x for x in CASES if arguments.weights == "pretrained" or not CASES[x].downloads]
    if others := sorted({*arguments.cases} - {*possible}):
        parser.error(f"with these weights the cases are {', '.join(possible)}, not {others[0]}")
    setup = ModelSetup(devices.resolve(arguments.device), arguments.weights)
    if arguments.json:
        results.require_writable(arguments.json)
    result = results.start("auto_pack", "measured", setup.device)
    result |= {"weights": setup.weights, "threads": torch.get_num_threads(), "cases": []}
    print(results.describe(result), flush=True)
    for name in arguments.cases or possible:
        result["cases"].append(measure(name, setup, arguments.seconds))
        if arguments.json:
            results.write(arguments.json, result)
    header = ["", "given", "real", "computed", "stock, s", "auto_pack, s", "speed-up", "error", ""]
    print(tables.aligned([header, *(row(case, setup) for case in result["cases"])]))
    return int(any(verdict(x, setup).startswith(("WRONG", "MISSES")) for x in result["cases"]))


if __name__ == "__main__":
    sys.exit(main())
