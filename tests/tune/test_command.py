"""`packattn tune`: what it makes of its trials, and that the trials can fail."""

import json
import re
import time

import pytest
import torch

from emulator import ptx, runtime
from packattn.backends import BACKENDS, cuda, gpu, tuning
from packattn.backends.triton.tiles import alternatives, default_tiles
from packattn.backends.tuning import KEYS, Choice, TuningKey
from packattn.bench.workers import Failed
from packattn.cli import check, main, trials, tune
from tests.targets import Target

CPU = torch.device("cpu")
TUNE = ["tune", "--device", "cpu"]
DEFAULTS = default_tiles("sm_80", 128)
FASTEST, SECOND = alternatives(DEFAULTS.forward)[:2]


class InProcess:
    """Stands in for the pool, whose workers would not see the emulated GPU."""

    def __init__(self, size, time_limit):
        pass

    def run(self, trials, deadline, alone=False):
        for key, trial in trials.items():
            if time.monotonic() < deadline:
                try:
                    yield key, trial()
                except Exception as error:
                    yield key, Failed(str(error))

    def close(self):
        pass


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(tune, "Pool", InProcess)
    monkeypatch.setattr(cuda.extension, "build", lambda arch: None)
    monkeypatch.setattr(trials, "_THREADS", torch.get_num_threads())


@pytest.fixture
def faults(monkeypatch):
    """Made-up trials, which fail for whatever is in this list.

    At head dim 64, cuda is twice as fast on every workload but the longest. Elsewhere it is slower.
    At 128, two of the forward's tiles beat the default. All other tiles are within noise of theirs.
    """
    planted = []

    def fail_for(*things):
        if any(thing in planted for thing in things):
            raise RuntimeError("planted")

    def time_backends(backends, device, key, tiles):
        fail_for("timing")
        times = {
            "triton": [2, 2, 2, 100],
            64: [1, 1, 1, 200],
            96: [3] * 3 + [90],
            128: [3] * 3 + [90],
        }
        rows = (times.get(name, times[key.head_dim]) for name in backends)
        by_workload = (dict(zip(trials.WORKLOADS, row, strict=True)) for row in rows)
        return dict(zip(backends, by_workload, strict=True))

    def time_tiles(candidates, device, key, is_backward):
        faster = {FASTEST: 0.5, SECOND: 0.9} if key.head_dim == 128 else {}
        return [{"sst2": 1}] + [{"sst2": faster.get(t.forward, 0.99)} for t in candidates[1:]]

    def check(backend, device, key, tiles):
        fail_for(backend, *(tile_set.forward for tile_set in tiles.values()))

    monkeypatch.setattr(trials, "check", check)
    monkeypatch.setattr(trials, "check_with_options", lambda *_: fail_for("options"))
    monkeypatch.setattr(trials, "time_backends", time_backends)
    monkeypatch.setattr(trials, "time_tiles", time_tiles)
    return planted


@pytest.mark.parametrize(
    ("failing", "status", "on_cuda", "forward"),
    [
        ([], 0, {64}, FASTEST),
        (["cuda"], 1, set(), FASTEST),
        (["triton"], 1, {64, 96, 128}, None),
        (["cuda", "triton"], 1, set(), None),
        (["timing"], 1, set(), None),
        ([FASTEST], 0, {64}, SECOND),
        (["options"], 0, {64}, None),
    ],
)
def test_the_command_replaces_the_choice(a100, faults, capsys, failing, status, on_cuda, forward):
    tuning.save(a100, Choice(KEYS[-1:]), {})
    faults += failing
    assert main(TUNE) == status
    choice = tuning.load(a100)
    assert {key.head_dim for key in choice.cuda} == on_cuda
    assert choice.tiles == ({128: DEFAULTS._replace(forward=forward)} if forward else {})
    printed = capsys.readouterr().out
    assert str(tuning.user_file(a100)) in printed
    assert ("planted" in printed) == bool(failing)


@pytest.mark.parametrize("flag", ["--head-dims", "--head-sizes"])
def test_tiles_are_searched_only_for_the_head_dims_asked_for(a100, faults, flag):
    for head_dim, tuned in ("64", []), ("128", [128]):
        assert main([*TUNE, flag, head_dim]) == 0
        assert list(tuning.load(a100).tiles) == tuned


def test_the_timings_are_printed_and_stored_under_the_keys_of_version_1(a100, faults, capsys):
    assert main(TUNE) == 0
    row = r"bfloat16, head dim 64, GQA +cuda( +1000\.000){3} +200000\.000 +fastest\n"
    assert re.search(row, capsys.readouterr().out)
    stored = json.loads(tuning.user_file(a100).read_text())
    assert "bfloat16, head size 64, grouped heads" in stored["cuda"]
    assert "float16, head size 128, equal heads" in stored["evidence"]["seconds"]


def test_a_budget_that_decides_nothing_keeps_the_old_choice(a100, faults, capsys):
    tuning.save(a100, Choice(KEYS[-1:]), {})
    assert main([*TUNE, "--budget", "0"]) == 1
    assert tuning.load(a100).cuda == {KEYS[-1]}
    assert "Raise --budget" in capsys.readouterr().out


def test_tiles_are_tuned_where_the_extension_cannot_be_built(a100, faults, monkeypatch, capsys):
    def build(arch):
        raise cuda.extension.BuildError(f"no nvcc for {arch}")

    with monkeypatch.context() as patch:
        patch.setattr(cuda.extension, "build", build)
        patch.setattr(cuda.extension, "why_missing", lambda: "its kernels are not built")
        assert main(TUNE) == 0
    assert tuning.load(a100) == Choice(frozenset(), {128: DEFAULTS._replace(forward=FASTEST)})
    assert "cuda: not usable: no nvcc for sm_80" in capsys.readouterr().out


def test_the_command_needs_a_gpu(capsys):
    assert main(TUNE) == 2
    assert "it needs an NVIDIA GPU" in capsys.readouterr().err


def test_the_timing_trials_launch_what_they_are_asked_to(own_cache, monkeypatch):
    monkeypatch.setattr(trials, "TOKENS", 8)
    monkeypatch.setattr(trials, "HEADS", 4)
    monkeypatch.setattr(trials, "WORKLOADS", ["sst2"])
    key = TuningKey(torch.bfloat16, 128, gqa=True)
    tall = DEFAULTS._replace(forward=DEFAULTS.forward._replace(block_m=128, num_warps=8))
    with Target("cuda", "emulated", "sm_80").running() as device:
        times = trials.time_tiles([DEFAULTS, tall], CPU, key, is_backward=False)
        assert {launch.block[0] for launch in device.launches} >= {128, 256}
        times += trials.time_backends(["cuda"], CPU, key, {}).values()
        assert "packattn" in device.launches[-1].name
    assert [seconds["sst2"] > 0 for seconds in times] == [True] * 3


def counting_in_twos(module):
    return ptx.PtxModule(
        re.sub(r"atom\.global\.inc(.*\]), \S+;", r"atom.global.add\1, 2;", module.text)
    )


@pytest.mark.slow
def test_a_fault_in_a_blocks_second_work_tile_fails_check_and_tune(own_cache, monkeypatch, capsys):
    """The fault is in the tile scheduler's counter, from which no block draws its first tile."""
    key = TuningKey(torch.float16, 64, gqa=False)
    monkeypatch.setattr(check, "_SPECIALISATIONS", [(key.dtype, key.head_dim, 1)])
    monkeypatch.setattr(tune, "KEYS", [key])
    monkeypatch.setattr(BACKENDS["triton"], "why_unusable", lambda device: "left out")
    with Target("cuda", "emulated", "sm_90").running():
        target = gpu.driver.describe(CPU)._replace(multiprocessors=48)
        monkeypatch.setattr(gpu.driver, "describe", lambda device: target)
        assert main(["check", "--device", "cpu", "--backend", "cuda"]) == 0
        capsys.readouterr()

        for library in runtime._libraries.values():
            monkeypatch.setattr(library, "_programs", {})
            monkeypatch.setattr(library, "_modules", list(map(counting_in_twos, library._modules)))
        assert main(["check", "--device", "cpu", "--backend", "cuda"]) == 1
        failed = re.findall(r"head dim 64 +(.*?) +FAILED", capsys.readouterr().out)
        assert failed == ["a full GPU", "deterministic=False"]

        tuning.save(target, Choice(KEYS), {})
        assert main(TUNE) == 1
        assert tuning.load(target).cuda == frozenset()
        assert "cuda: FAILED: float16, head dim 64, MHA, a full" in capsys.readouterr().out
