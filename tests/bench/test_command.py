"""`packattn bench`: what it admits, what it counts and what it writes. No test asserts a speed."""

import argparse

import pytest
import torch
from torch.torch_version import TorchVersion

from packattn.bench import results, table, timer, workloads
from packattn.bench.case import Case
from packattn.bench.contenders import CONTENDERS, KERNELS
from packattn.bench.contenders.base import Unavailable
from packattn.bench.contenders.sdpa import Loop
from packattn.cli import bench, main

CPU = torch.device("cpu")
SMALL = ["bench", "--device", "cpu", "--tokens", "96", "--heads", "2", "--head-dims", "8"]
SMALL += ["--seconds", "0.01"]


def run(tmp_path, *arguments):
    path = tmp_path / "result.json"
    status = main([*SMALL, "--json", str(path), *arguments])
    return status, results.read(path)


def test_every_contender_is_timed_or_explained(tmp_path, capsys):
    status, result = run(tmp_path, "--workloads", "sst2", "--plot", str(tmp_path / "plot.png"))
    rows = result["cases"][0]["contenders"]
    assert status == 0
    assert list(rows) == list(KERNELS)
    timed = {name for name, row in rows.items() if row["status"] == "ok"}
    assert timed == {"packattn-torch", "sdpa-padded", "sdpa-mask", "sdpa-loop"}
    assert all(rows[name]["eager"]["samples"] >= 2 for name in timed)
    printed = capsys.readouterr().out
    assert all(name in printed and rows[name]["reason"] for name in rows.keys() - timed)
    assert result["versions"]["torch"] == torch.__version__
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def shapes_of(device, *flags):
    bench.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([*flags, "--dtype", "float16"])
    cases = bench.choose_cases(arguments, torch.device(device))
    return {f"{c.heads}/{c.kv_heads}x{c.head_dim}@{c.tokens}" for c in cases}


@pytest.mark.parametrize(("device", "totals"), [("cpu", [2048]), ("cuda", [4096, 16384])])
def test_the_default_is_four_models(device, totals):
    models = "32/8x128", "28/4x128", "14/2x64", "9/3x64"
    assert shapes_of(device) == {f"{model}@{tokens}" for model in models for tokens in totals}


def test_the_flags_for_heads_keep_their_own_defaults():
    assert shapes_of("cpu", "--head-sizes", "64") == {"8/8x64@4096", "8/2x64@4096", "8/1x64@4096"}
    assert shapes_of("cuda", "--kv-heads", "4") == {"32/4x64@16384", "32/4x128@16384"}


def test_a_model_is_named_in_the_table_the_file_and_the_plot(tmp_path, capsys):
    flags = "--model Qwen2.5-7B --tokens 32 --workloads sst2 --seconds 0 --device cpu"
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")]
    contenders = ["--contenders", "packattn-torch", "sdpa-loop"]
    assert main(["bench", *flags.split(), *files, *contenders]) == 0
    (case,) = results.read(tmp_path / "run.json")["cases"]
    assert (case["heads"], case["kv_heads"], case["head_size"]) == (28, 4, 128)
    assert case["model"] == "qwen2.5-7b"
    for text in capsys.readouterr().out, (tmp_path / "run.svg").read_text():
        assert "qwen2.5-7b, 32 tokens" in text
        assert "GFLOP/s" in text


def test_an_unknown_model_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--model", "qwen"])
    assert "qwen2.5-7b" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "text"), [(2.5e7, "0.0250 GFLOP/s"), (6.1e14, "610 TFLOP/s")])
def test_a_rate_has_a_unit_that_suits_it(rate, text):
    assert table.flop_rate(rate) == text


class Leaky(Loop):
    def set_up(self):
        return [self.case.tokens]


class Broken(Loop):
    def attend(self, *arguments):
        raise RuntimeError("out of order")


def test_a_wrong_or_broken_contender_is_not_timed_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "packattn-torch", Leaky)
    monkeypatch.setitem(CONTENDERS, "flex", Broken)
    names = "packattn-torch", "flex", "sdpa-loop"
    status, result = run(tmp_path, "--workloads", "sst2", "--contenders", *names)
    rows = result["cases"][0]["contenders"]
    assert status == 1
    assert [rows[name]["status"] for name in names] == ["wrong", "failed", "ok"]
    assert "out of order" in rows["flex"]["reason"]


@pytest.mark.parametrize(
    "text",
    [
        "[24, 0]",
        "24\n24\n",
        '"Length";"Count"\n"24.0"; 2\n;\n',
        "\ufefflength,count\r\n24,7\r\n\r\n",
    ],
)
def test_the_users_own_lengths(tmp_path, text):
    (tmp_path / "lengths").write_text(text, encoding="utf-8")
    _, result = run(tmp_path, "--lengths", str(tmp_path / "lengths"), "--contenders", "sdpa-loop")
    assert [(case["documents"], case["longest"]) for case in result["cases"]] == [(4, 24)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("3\n-4\n", "line 2"), ("[3, 1.5]", "entry 1"), ("0\n", "no document"), ("2 4\n", "line 1")],
)
def test_a_bad_file_of_lengths(tmp_path, capsys, text, message):
    (tmp_path / "lengths").write_text(text)
    assert main([*SMALL, "--lengths", str(tmp_path / "lengths")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", workloads.QUANTILES)
def test_draws_follow_their_summary_figures(name):
    least, *_, most = quantiles = workloads.QUANTILES[name]
    lengths = sorted(workloads.draw(name, 4000 * quantiles[3])[:-1])
    assert least <= lengths[0] <= lengths[-1] <= most
    assert lengths[len(lengths) // 2] == pytest.approx(quantiles[3], rel=0.06)


def test_only_visible_pairs_count():
    case = Case("two", (2, 3), heads=4, kv_heads=1, head_dim=8, dtype=torch.bfloat16, device=CPU)
    assert case.visible_pairs == 3 + 6
    assert case.forward_cost.flops + case.backward_cost.flops == 14 * 8 * 9 * 4
    assert case.forward_cost.bytes == 5 * 4 * 8 * (4 + 4 / 4)


def test_the_timer_interleaves_and_takes_the_median():
    now, order = [0.0], []

    def task(name, costs):
        def run():
            order.append(name)
            now[0] += costs.pop(0)

        return run

    warm_ups = [1000, 1000]
    tasks = {"a": task("a", [*warm_ups, 1, 2, 3, 4, 90]), "b": task("b", [*warm_ups, *[5] * 5])}
    timings = timer.measure(tasks, torch.device("cpu"), seconds=0, cold=False, clock=lambda: now[0])
    assert (timings["a"].low, timings["a"].median, timings["a"].high) == (2, 3, 4)
    assert all({*order[at : at + 2]} == {"a", "b"} for at in range(0, len(order), 2))


def test_a_slow_task_leaves_a_fast_one_its_samples():
    now = [0.0]

    def task(cost):
        return lambda: now.append(now.pop() + cost)

    tasks, cpu = {"slow": task(100), "fast": task(1)}, torch.device("cpu")
    timings = timer.measure(tasks, cpu, seconds=80, cold=False, clock=lambda: now[0])
    assert (timings["slow"].samples, timings["fast"].samples) == (5, 40)


def test_cudnn_is_kept_from_the_lengths_that_overrun_its_buffer(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)

    def make(version, longest):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        shape = {"heads": 2, "kv_heads": 2, "head_dim": 64, "dtype": torch.float16}
        CONTENDERS["cudnn"](Case("", (3, longest), **shape, device=torch.device("cuda")))

    make("2.11.0+cu130", 64)
    make("2.14.0+cu130", 65)
    with pytest.raises(Unavailable, match="overrun"):
        make("2.11.0+cu130", 65)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "2/1x8@64"], "replaces"),
        (["--model", "gpt2"], "--model replaces --heads"),
        (["--time-limit", "5"], "need --isolate"),
        (["--build"], "needs a GPU"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(capsys, arguments, message):
    assert main([*SMALL, *arguments]) == 2
    assert message in capsys.readouterr().err
