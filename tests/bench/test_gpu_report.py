"""The report's rehearsal: planted faults, a signal, the deadline, and a second machine."""

import argparse
import json
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from bench import gpu_report
from bench.report import definitions, runner, saved
from bench.report.definitions import RESULT, ReportStage
from packattn import devices
from packattn.backends.gpu import Gpu
from packattn.bench import processes, results
from packattn.bench.contenders import COMPILE_AT_RUN_TIME
from packattn.cli import bench, check, tune
from tests.processes import Mark

H100 = Gpu("NVIDIA H100", "sm_90", 132, 232448)


def python(program, *arguments, **fields):
    return ReportStage([sys.executable, "-c", program, *map(str, arguments)], **fields)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the report on these stages, and returns its exit status and its stages' records."""
    monkeypatch.setattr(runner, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(runner, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(stages, *arguments, folder=tmp_path):
        monkeypatch.setattr(definitions, "stages", lambda *_, **__: stages)
        status = gpu_report.main(["--folder", str(folder), "--output", "r.json", *arguments])
        path = folder / "r.json"
        return status, path.exists() and results.read(path)["stages"]

    return run


def statuses(records):
    return {name: record["status"] for name, record in records.items()}


@pytest.mark.slow
def test_faults_and_sigterm_cost_no_other_contender_its_figures(tmp_path, monkeypatch):
    mark, stages = Mark(monkeypatch), definitions.stages(None)
    planted = python("from tests.bench import planted; planted.run()").command
    command = [*planted, *stages["headline"].command[3:], "--seconds", "0"]
    stages["headline"] = ReportStage(command, 900, {"OMP_NUM_THREADS": "1"})
    monkeypatch.setattr(definitions, "stages", lambda *_, **__: stages)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status = gpu_report.main(["--folder", str(tmp_path), "--stages", "headline", "check"])
    assert status == 128 + signal.SIGTERM, (tmp_path / "rehearsal.log").read_text()
    assert mark.left_behind() == []

    report = results.read(tmp_path / "rehearsal.json")
    assert statuses(report["stages"]) == {"headline": "cut short"}
    first, *later = (case["contenders"] for case in report["stages"]["headline"]["result"]["cases"])
    assert list(statuses(first).values()) == ["ok"] * 4
    causes = {
        "packattn-cuda": "did not finish",
        "packattn-cuda-nondet": "illegal memory access",
        "flash-attn-3": "signal 11",
    }
    for rows in later:
        assert rows["sdpa-loop"]["status"] == "ok"
        assert all(cause in rows[name]["reason"] for name, cause in causes.items())
    assert saved.dropped_contenders(report) == set(causes)
    report["stages"]["check-cuda"] = {"status": "ok"}
    assert saved.dropped_contenders(report) == {"flash-attn-3"}
    assert 'planted.py", line' in (tmp_path / "rehearsal.log").read_text()


def test_the_deadline_keeps_a_stages_results_and_a_later_run_does_the_rest(
    run, tmp_path, monkeypatch
):
    mark, late, runs = Mark(monkeypatch), tmp_path / "late", tmp_path / "runs"
    slow = (
        "import os, sys; print('x' * 9000); open(sys.argv[1], 'w').write('[7]')\n"
        "if not os.path.exists(sys.argv[2]): os.system(f'sleep 600 & touch {sys.argv[2]}; wait')"
    )
    stages = {
        "first": python("import sys; open(sys.argv[1], 'a').write('ran')", runs),
        "slow": python(slow, RESULT, late),
        "last": python(""),
    }
    monkeypatch.setattr(gpu_report, "time", SimpleNamespace(monotonic=lambda: 99 * late.exists()))
    status, records = run(stages, "--deadline", "60")
    assert (status, statuses(records)) == (0, {"first": "ok", "slow": "cut short"})
    assert records["slow"]["result"] == [7]
    assert mark.left_behind() == []

    status, records = run(stages, "--resume", str(tmp_path / "r.json"), folder=tmp_path / "next")
    assert (status, set(statuses(records).values()), runs.read_text()) == (0, {"ok"}, "ran")
    assert (tmp_path / "next" / "r.log").read_text().count(f"[slow] {'x' * 9000}\n") == 2


def test_a_second_run_that_gets_less_far_keeps_the_first_runs_figures(run, tmp_path, monkeypatch):
    late = tmp_path / "late"
    monkeypatch.setattr(gpu_report, "time", SimpleNamespace(monotonic=lambda: 99 * late.exists()))
    program = "import os, sys; open(sys.argv[1], 'w').write(sys.argv[2]); os.system(sys.argv[3])"
    hang = f"touch {late}; sleep 600"
    for written, then, kept in ("[1, 2]", hang, [1, 2]), ("[3]", hang, [1, 2]), ("[4]", "", [4]):
        late.unlink(missing_ok=True)
        records = run({"stage": python(program, RESULT, written, then)}, "--deadline", "60")[1]
        assert records["stage"]["result"] == kept


def test_results_of_other_code_are_never_mixed_in(run, tmp_path, monkeypatch, capsys):
    stages = {"one": python(""), "two": python("")}
    (source := tmp_path / "csrc" / "kernel.cu").parent.mkdir()
    monkeypatch.setattr(saved, "ROOT", tmp_path)
    source.write_text("before")
    run(stages, "--stages", "one", "--commit", "abc")
    assert results.read(tmp_path / "r.json")["commit"] == "abc"
    source.write_text("after")
    assert run(stages, "--resume", str(tmp_path / "r.json"))[0] == 2
    assert "it has sources" in capsys.readouterr().err
    assert list(run(stages, "--stages", "two")[1]) == ["two"]


def test_a_backend_that_fails_is_dropped_and_the_others_go_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 8)
    hang = "import time; time.sleep(600)"
    stages = {
        "check-cuda": python(hang, limit=0.1, group="checks", judges="cuda"),
        "beside": python(hang, limit=600, group="checks", needs=["cuda"]),
        "after": python("", group="checks", needs=["cuda"], after="check-cuda"),
        "other": python("", group="checks", needs=["triton"]),
        "later": python("", needs=["cuda"]),
        "fails": python("import sys; sys.exit(f'{sys.argv[1]}/file: wrong')", tmp_path),
        "missing": ReportStage(["no-such-program"]),
    }
    status, records = run(stages)
    assert status == 1
    assert [records[name]["status"] for name in stages] == [
        "timed out", "dropped", "dropped", "ok", "dropped", "failed", "failed",
    ]  # fmt: skip
    assert records["fails"]["output"] == ".../file: wrong\n"


def test_a_fresh_machine_gets_the_build_and_the_tuning_again(run, tmp_path, monkeypatch):
    hardware = {"device": "cuda", "cpu": "", "threads": 1, "gpu": H100._asdict()}
    monkeypatch.setattr(results, "_hardware", lambda device: hardware)
    cache = "import os; os.chdir(os.environ['XDG_CACHE_HOME']); "
    tuned = "packattn/tuned/nvidia-h100.json"
    stages = {
        "build": python(f"{cache}os.makedirs('packattn/tuned', exist_ok=True); os.mkdir('built')"),
        "tune": python(f"{cache}open('{tuned}', 'w').write('[1]')", loads_extension=True),
        "bench": python(f"{cache}os.stat('built'); os.stat('{tuned}')", loads_extension=True),
    }
    for machine, arguments in ("one", ["--stages", "tune"]), ("two", []):
        (tmp_path / machine).mkdir()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        status, records = run(stages, *arguments)
    assert (status, list(records)) == (0, list(stages))
    assert json.loads((tmp_path / "tuned" / "nvidia-h100.json").read_text()) == [1]


def test_a_stage_whose_tests_all_skip_has_not_passed(run, tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip()\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "bench.report.pytest_outcomes",
        f"--outcomes={RESULT}",
    ]
    stage = ReportStage([*command, str(tmp_path)], 600, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    record = run({"tests": stage})[1]["tests"]
    assert (record["status"], record["result"]["skipped"]) == ("skipped", 1)


def test_the_table_compares_with_the_fastest_peer_by_each_measure(tmp_path, capsys):
    times = {"packattn-cuda": (10, 50), "flash-attn-3": (20, 200), "cudnn": (40, 75)}
    rows = {
        name: {"status": "ok", "seconds": device / 1e6, "eager": {"median": eager / 1e6}}
        for name, (device, eager) in times.items()
    }
    case = bench_cases(definitions.stages("sm_90")["headline"])[1][0].summary() | {
        "contenders": rows
    }
    report = results.start("gpu report", "measured", torch.device("cpu"))
    report["stages"] = {
        "headline": {"status": "ok", "result": {"cases": [case]}},
        "check-cuda": {"status": "failed", "judges": "cuda"},
    }
    saved.write(tmp_path / "r.json", report)
    assert gpu_report.main(["--table", str(tmp_path / "r.json")]) == 0
    printed = capsys.readouterr().out
    assert "| `cudnn` | 40.0 / 75.0 |" in printed
    assert "| Speed-up of `packattn-cuda`† | 2.00 / 1.50 |" in printed


def bench_cases(stage):
    bench.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([*stage.command[4:], "--dtype", "bfloat16"])
    return arguments.contenders, bench.choose_cases(arguments, torch.device("cpu"))


def test_the_benchmarks_leave_out_what_has_failed():
    stages = definitions.stages("sm_90", dropped={"cuda", "flex"})
    for name in "bench-models", "bench-short", "bench-long", "bench-fixed":
        contenders = set(bench_cases(stages[name])[0])
        assert "packattn-triton" in contenders
        assert not contenders & {"packattn-cuda", "packattn-cuda-nondet", "flex"}
    contenders, cases = bench_cases(stages["bench-trees"])
    assert {"packattn-triton", "torch-varlen-gathered"} <= set(contenders)
    assert not {"packattn-cuda-repeated", "flex"} & set(contenders)
    assert all(case.has_trees for case in cases)
    without = definitions.stages("sm_90", dropped={"flash-attn-3"})["bench-trees"]
    assert not any(name.startswith("flash-attn-3") for name in without.command)
    assert bench_cases(stages["bench-sm80"])[0] == ["torch-varlen", *definitions._OURS[:2]]


def test_the_headline_comes_first_and_the_samples_leave_each_stage_time_to_compile(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 16)
    stages = definitions.stages("sm_90")
    assert next(iter(stages)) == "headline"
    for name, stage in stages.items():
        if name == "headline" or name.startswith("bench-"):
            seconds = float(stage.command[stage.command.index("--seconds") + 1])
            assert len(bench_cases(stage)[1]) * seconds <= stage.limit / 4, name


def test_a_machine_skips_only_the_stages_that_it_cannot_run():
    def skipped(arch):
        return {name for name, stage in definitions.stages(arch).items() if stage.skip_reason}

    names = definitions.stages(None)
    hopper = {"check-sm80", "bench-sm80"}
    cuda = {"build", *hopper, *(name for name in names if name.endswith("-cuda"))}
    assert skipped("sm_90") == set()
    assert skipped("sm_80") == skipped("sm_100") == hopper
    assert skipped("sm_75") == skipped("gfx942") == cuda
    triton = {name for name in names if name.endswith("-triton")}
    assert skipped(None) == {"tune", "hybrids", *cuda, *triton}


@pytest.mark.parametrize("module", [bench, check, tune])
def test_the_commands_take_the_options_that_a_gpu_would_give_them(module):
    module.add_arguments(parser := argparse.ArgumentParser())
    name = module.__name__.rpartition(".")[2]
    commands = [
        stage.command for stage in definitions.stages("sm_90").values() if name in stage.command
    ]
    assert commands
    for command in commands:
        assert parser.parse_known_args(command[command.index(name) + 1 :])[1] == []


def test_few_compiles_come_before_the_first_table(monkeypatch):
    import triton

    import emulator
    import packattn

    monkeypatch.setattr(devices, "cores", lambda: 16)
    monkeypatch.setattr(processes.memory, "total_bytes", lambda device: 79 << 30)
    contenders, cases = bench_cases(definitions.stages("sm_90")["headline"])
    for name in set(contenders).intersection(COMPILE_AT_RUN_TIME):
        assert [len(share) for share in processes.divide(name, cases, isolate=True)] == [3, 3]

    compiles = set()
    monkeypatch.setattr("packattn.backends.triton.launch.has_hooks", lambda: True)  # cache nothing
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda kernel, key, *_: compiles.add((id(kernel), key))
    )
    with emulator.gpu("sm_90"):
        for case in cases:
            shapes = ((case.tokens, n, case.head_dim) for n in (case.heads, *[case.kv_heads] * 2))
            qkv = [torch.empty(shape, dtype=case.dtype, requires_grad=True) for shape in shapes]
            out = packattn.attention(*qkv, case.offsets, backend="triton")
            torch.autograd.grad(out, qkv, torch.empty_like(out))
    assert 0 < len(compiles) <= 8  # two shapes, forward and backward, and short and long documents
