"""The report's stages, most important first. Their sizes and limits suit an H100 and 16 cores."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from packattn import devices
from packattn.bench import tree_workloads
from packattn.bench.contenders import CONTENDERS, backend_of, form_of, kernel_of
from packattn.bench.models import DEFAULT_MODELS, MODELS
from packattn.bench.workloads import FIXED_LENGTHS, SHORT_SETS

# In a command, this stands for a JSON file. The report takes a copy each time that it changes.
RESULT = "{result}"
HEADLINE_WORKLOADS = ("sst2", "gsm8k", "openchat")
HEADLINE_SHAPES = ("32/8x128@16384", "14/2x64@4096")
_MODEL_SHAPES = tuple(
    "{}/{}x{}@{}".format(*MODELS[name], tokens)
    for name in DEFAULT_MODELS
    for tokens in (4096, 16384)
)
_OURS = ("packattn-cuda", "packattn-cuda-nondet", "packattn-triton")
_FLASH = ("flash-attn-2", "flash-attn-3", "flash-attn-4", "torch-varlen")
_PEERS = (*_FLASH, "cudnn", "flex")
_TREE_SHAPE = "32/8x128@12288"  # two of `tree_workloads.EXACT`
_TREE_CONTENDERS = (
    "packattn-triton",
    "packattn-cuda-repeated",
    "packattn-triton-repeated",
    *(name for name in CONTENDERS if form_of(name) and kernel_of(name) in _FLASH),
    "flex",
)
_CORES = 16
TUNE_BUDGET = 120.0  # seconds


class ReportStage(NamedTuple):
    """A command of the report. `needs` and `judges` name backends, or "sm80" for those kernels."""

    command: Sequence[str]
    limit: float = 120.0  # seconds
    environment: dict[str, str] | None = None
    group: str | None = None  # consecutive stages of a group run in parallel. A timing has none
    needs: Collection[str] = ()  # if any of these has failed, this stage is dropped
    judges: str | None = None  # the backend that counts as failed if this stage fails
    after: str | None = None  # a stage of its group that has to end first
    skip_reason: str | None = None  # set if it cannot run on this machine
    loads_extension: bool = False


def stages(
    arch: str | None, *, dropped: Collection[str] = (), tune_budget: float = TUNE_BUDGET
) -> dict[str, ReportStage]:
    """With no `arch` this is the rehearsal: the same commands, on the CPU and smaller.

    The benchmarks leave out the contenders in `dropped`, and those of the backends in it.
    """
    python, cores = sys.executable, devices.cores()
    packattn = [python, "-m", "packattn"]
    slowness = min(max(_CORES / cores, 1), 4)
    no_gpu = None if arch else "it needs a GPU"
    capability = int(arch[3:]) if arch and arch.startswith("sm_") else 0
    no_cuda = no_gpu or (None if capability >= 80 else "it needs NVIDIA's sm_80 or later")
    no_hopper = no_gpu or (None if capability == 90 else "it is for sm_90")
    skip_reasons = {"cuda": no_cuda, "triton": no_gpu, "torch": None}
    sm80 = {"PACKATTN_CUDA_KERNELS": "sm80"}

    def is_kept(name: str) -> bool:
        return not {name, kernel_of(name), backend_of(name)} & {*dropped}

    def bench(
        workloads: Sequence[str],
        shapes: Sequence[str],
        names: Sequence[str],
        cpu_peer: str = "sdpa-loop",
    ) -> list[str]:
        if not arch:
            shapes, names = ["4/2x16@128"], [*names[:1], "packattn-torch", cpu_peer]
        return [
            *packattn, "bench", "--isolate", "--json", RESULT,
            "--seconds", "2.4" if arch else "0.1",
            "--time-limit", f"{30 * slowness:g}", "--compile-limit", f"{150 * slowness:g}",
            "--workloads", *workloads, "--shapes", *shapes,
            "--contenders", *filter(is_kept, names),
        ]  # fmt: skip

    def for_backend(backend: str, command: Sequence[str], limit: float, group: str) -> ReportStage:
        return ReportStage(
            command, limit, environment={"OMP_NUM_THREADS": "2"}, group=group, needs=[backend],
            after="check-cuda" if backend == "cuda" else None,  # a hung kernel would slow them all
            skip_reason=skip_reasons[backend], loads_extension=backend == "cuda",
        )  # fmt: skip

    def check(backend: str, limit: float) -> ReportStage:
        stage = for_backend(
            backend, [*packattn, "check", f"--backend={backend}"], limit, "correctness"
        )
        return stage._replace(judges=backend, after=None)

    def pytest(
        backend: str, folder: str, chosen: str, processes: int, limit: float = 150
    ) -> ReportStage:
        command = [python, "-m", "pytest", "-q", "--tb=short", "-rEs", folder, "-k", chosen]
        command += [
            "-p",
            "bench.report.pytest_outcomes",
            f"--outcomes={RESULT}",
            "-p",
            "no:cacheprovider",
        ]
        if processes > 1 and importlib.util.find_spec("xdist"):
            command += ["-n", str(processes), "--dist=worksteal"]
        return for_backend(backend, command, limit, "correctness")

    def contract(backend: str, processes: int) -> ReportStage:
        return pytest(backend, "tests/contract", f"{backend}-{'gpu' if arch else 'cpu'}", processes)

    def sanitizer(tool: str, backend: str) -> ReportStage:
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        command += ["--target-processes=all", "--kernel-name=regex=attention_|packattn"]
        stage = for_backend(backend, [*command, *check(backend, 0).command], 120, "sanitizers")
        return stage._replace(environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    def timing(command: Sequence[str], limit: float) -> ReportStage:
        return ReportStage(command, limit, loads_extension=True)

    fastest, gqa = (*_OURS, *_PEERS), HEADLINE_SHAPES[:1]
    fixed = [f"fixed-{length}" for length in (FIXED_LENGTHS[::3] if arch else FIXED_LENGTHS[:1])]
    trees = [*tree_workloads.DRAWN, tree_workloads.EXACT] if arch else ["tree-32+4x24"]
    headline = bench(HEADLINE_WORKLOADS, HEADLINE_SHAPES, fastest) + ["--build"] * (not no_cuda)
    training = [python, "-m", "bench.training_step", "--workloads", "sst2", "gsm8k"]
    tune = [*packattn, "tune", "--budget", f"{tune_budget:g}", "--head-dims", "64", "128"]
    tune += ["--time-limit", f"{60 * slowness:g}"]
    defined = {
        "headline": ReportStage(headline, 300),
        "build": ReportStage(
            [python, "-m", "packattn.backends.cuda.extension", str(arch)],
            180, judges="cuda", skip_reason=no_cuda,
        ),
        "check-cuda": check("cuda", 90),
        "check-triton": check("triton", 210),
        "check-torch": check("torch", 120),
        "contract-triton": contract("triton", cores // 2),  # most of its time goes to the compiler
        "contract-cuda": contract("cuda", cores // 4),
        "contract-torch": contract("torch", cores // 5),
        "graphs-and-syncs-cuda": pytest("cuda", "tests/gpu", "cuda-gpu", 1),
        "graphs-and-syncs-triton": pytest(
            "triton", "tests/gpu", "not (cuda-gpu or hybrids)", cores // 8
        ),
        "hybrids": pytest("torch", "tests/gpu", "hybrids", cores // 4, 300)._replace(
            skip_reason=no_gpu
        ),
        # The CUDA driver compiles their PTX, which takes a while the first time.
        "check-sm80": check("cuda", 150)._replace(
            environment=sm80, needs=[], judges="sm80", skip_reason=no_hopper
        ),
        "bench-sm80": timing(
            [*bench(HEADLINE_WORKLOADS, HEADLINE_SHAPES, ["torch-varlen"]), *_OURS[:2],
             "--seconds", "0.6", "--time-limit", "90"], 120,
        )._replace(environment=sm80, needs=["sm80"], skip_reason=no_hopper),
        "tune": timing(tune, tune_budget + 80)._replace(skip_reason=no_gpu),
        "bench-models": timing(bench(HEADLINE_WORKLOADS, _MODEL_SHAPES, fastest), 300),
        "bench-trees": timing(
            bench(trees, [_TREE_SHAPE], _TREE_CONTENDERS, cpu_peer="sdpa-loop-repeated"), 120
        ),
        "bench-short": timing(
            bench(SHORT_SETS, [*gqa, "32/32x128@16384"], [*fastest, "sdpa-padded"]), 150
        ),
        "bench-long": timing(bench(["wikipedia", "r1", "skewed"], gqa, fastest), 90),
        "bench-fixed": timing(bench(fixed, gqa, fastest), 90),
        "training-step": timing([*training, "--seconds", "2", "--json", RESULT], 90),
        "auto-pack": timing(
            [python, "-m", "bench.auto_pack", "--weights", "random" if arch else "tiny",
             "--seconds", "3" if arch else "0.1", "--json", RESULT], 150,
        ),
        "host-time": timing(
            [python, "-m", "bench.host_time", "--seconds", "1", "--json", RESULT], 120
        ),
        "memcheck-cuda": sanitizer("memcheck", "cuda"),
        "racecheck-cuda": sanitizer("racecheck", "cuda"),
        "memcheck-triton": sanitizer("memcheck", "triton"),
    }  # fmt: skip
    return {name: stage._replace(limit=stage.limit * slowness) for name, stage in defined.items()}
