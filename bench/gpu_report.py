"""Everything that needs a real GPU, in stages, into one file to commit under bench/results/.

    make gpu-report
    make gpu-report ARGS="--stages build contract-cuda"

Each stage is a process of its own with a time limit, so a hung kernel costs that stage alone. The
file is written after each stage, and a later run at the same commit adds to it.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from packattn.bench import results
from packattn.bench.workloads import FIXED_LENGTHS, LONG_SETS, SHORT_SETS

ROOT = Path(__file__).parents[1]
LIMIT = 450.0  # seconds for a stage
RESULT = "{result}"  # in a command: a JSON file to take into the report
_TAIL = 2000  # characters kept of what a stage printed
_NO_TEST_RAN = re.compile(r"^\d+ skipped", re.MULTILINE)  # pytest lists any passes first


class Stage(NamedTuple):
    command: list[str]
    environment: dict[str, str] | None = None
    needs_gpu: bool = False  # even to rehearse


def plan(arch: str | None) -> dict[str, Stage]:
    """With no `arch` this is the rehearsal: the same commands, on the CPU and smaller."""
    python = sys.executable
    packattn = [python, "-m", "packattn"]
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-rfEs"]
    if arch and importlib.util.find_spec("xdist"):
        pytest += ["-n", "6"]  # most of the time goes to Triton's compiler

    def contract(backend: str) -> Stage:
        place = f"{backend}-{'gpu' if arch else 'cpu'}"
        threads = {"OMP_NUM_THREADS": "2"}  # or each worker's float64 reference takes every core
        return Stage([*pytest, "tests/contract", "-k", place], threads, backend != "torch")

    def sanitizer(tool: str, backend: str) -> Stage:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        command += ["--kernel-name=regex=attention_|packattn", *packattn, "check"]
        return Stage(
            [*command, f"--backend={backend}"], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, True
        )

    def bench(*workloads: str) -> Stage:
        size = ["--head-sizes", "128"] if arch else ["--quick", "--seconds", "0.1"]
        return Stage([*packattn, "bench", *size, "--json", RESULT, "--workloads", *workloads])

    archs = {"PACKATTN_CUDA_ARCHS": arch[3:]} if arch and arch.startswith("sm_") else {}
    fixed = FIXED_LENGTHS[::3] if arch else FIXED_LENGTHS[:1]
    return {
        "build": Stage(
            [python, "setup.py", "build_ext", "--inplace"], {"PACKATTN_BUILD_CUDA": "1", **archs}
        ),
        "check": Stage([*packattn, "check"]),
        **{f"contract-{backend}": contract(backend) for backend in ("cuda", "triton", "torch")},
        "graphs-and-syncs": Stage([*pytest, "tests/gpu"], needs_gpu=True),
        "memcheck-cuda": sanitizer("memcheck", "cuda"),
        "racecheck-cuda": sanitizer("racecheck", "cuda"),
        "memcheck-triton": sanitizer("memcheck", "triton"),
        "bench-short": bench(*SHORT_SETS),
        "bench-long": bench("wikipedia", *LONG_SETS, "skewed"),
        "bench-fixed": bench(*(f"fixed-{length}" for length in fixed)),
        "training-step": Stage([python, "-m", "bench.training_step", "--json", RESULT]),
        "host-time": Stage([python, "-m", "bench.host_time", "--json", RESULT]),
    }


def run_stage(stage: Stage, limit: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        log, result = Path(directory, "log"), Path(directory, "result.json")
        command = [str(result) if word == RESULT else word for word in stage.command]
        start = time.monotonic()
        status = _run(command, os.environ | (stage.environment or {}), log, limit)
        printed = log.read_text(errors="replace")
        if status == "ok" and _NO_TEST_RAN.search(printed):
            status = "skipped"
        record = {"status": status, "seconds": time.monotonic() - start}
        with contextlib.suppress(OSError, json.JSONDecodeError):  # it was cut short, or has none
            record["result"] = json.loads(result.read_text())
    if status != "ok" or "result" not in record:
        for path, name in (ROOT, "."), (sys.prefix, "<python>"), (directory, "<temporary>"):
            printed = printed.replace(str(path), name)
        record["output"] = printed[-_TAIL:]
    return record


def _run(command: list[str], environment: dict[str, str], log: Path, limit: float) -> str:
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        except FileNotFoundError:
            file.write(f"{command[0]} is not on the PATH")
            return "failed"
        try:
            return "failed" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:  # its workers too, or they would keep the GPU
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def open_report(path: Path, fresh: dict[str, Any]) -> dict[str, Any]:
    """Stages from other code or another machine are not mixed in."""
    if not path.exists():
        return fresh | {"stages": {}}
    earlier = results.read(path)
    same = all(earlier.get(key) == fresh[key] for key in ("kind", "hardware", "versions"))
    commits = {(report["commit"] or "").removesuffix("-dirty") for report in (earlier, fresh)}
    return fresh | {"stages": earlier["stages"] if same and len(commits) == 1 else {}}


def main(argv: list[str] | None = None) -> int:
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--stages", nargs="+", choices=plan(None), metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: named for the GPU")
    parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for each stage")
    arguments = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    fresh = results.start("gpu report" if on_gpu else "rehearsal", "measured", device)
    gpu = fresh["hardware"].get("gpu", {})
    name = re.sub(r"\W+", "-", gpu.get("name", "")).lower()
    default = ROOT / "bench" / "results" / f"{name}.json" if on_gpu else Path("rehearsal.json")
    path = arguments.output or default
    results.require_writable(path)
    report, stages = open_report(path, fresh), plan(gpu.get("arch"))
    print(
        results.describe(report) + ("" if on_gpu else "\nThere is no GPU, so this is a rehearsal.")
    )

    failed = False
    for name in arguments.stages or stages:
        if stages[name].needs_gpu and not on_gpu:
            record: dict[str, Any] = {"status": "needs a GPU", "seconds": 0}
        else:
            record = run_stage(stages[name], arguments.limit)
        report["stages"][name] = record
        results.write(path, report)
        print(f"{name:18} {record['status']:12} {record['seconds']:4.0f} s", flush=True)
        if record["status"] in ("failed", "timed out"):
            failed = True
            print(record["output"], flush=True)
    print(f"Wrote {path}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
