"""`packattn tune`, its file, and what `auto` makes of it."""

import json
import os
import signal
import threading
import time
import warnings
from functools import partial

import pytest
import torch

from packattn import backends
from packattn.arguments import build_call
from packattn.backends import cuda, gpu, triton, tuning
from packattn.backends.tuning import FORMS, Form
from packattn.checks.subject import Mismatch
from packattn.cli import main, trials
from tests.targets import Target

CPU = torch.device("cpu")
FORM = Form(torch.bfloat16, 64, True)


@pytest.fixture
def a100(tmp_path, monkeypatch):
    with Target("cuda", "emulated", "sm_80").running():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(tuning, "KEPT", tmp_path / "kept")
        tuning.cuda_forms.cache_clear()
        yield gpu.driver.describe(CPU)
        tuning.cuda_forms.cache_clear()


def auto(form=FORM, **options):
    """The backend that a new process would take."""
    tuning.cuda_forms.cache_clear()
    q, k = (torch.zeros(4, heads, form.dim, dtype=form.dtype) for heads in (1 + form.grouped, 1))
    return backends.choose("auto", build_call(q, k, k, [0, 4], **options))


def test_auto_takes_cuda_only_for_the_forms_that_it_won(a100):
    assert auto() is triton
    tuning.save(a100, [FORM], {})
    assert [form for form in FORMS if auto(form) is cuda] == [FORM]
    assert auto(softcap=1.0) is triton


def test_a_result_for_another_model_does_not_count(a100):
    tuning.save(a100._replace(name="NVIDIA A30"), FORMS, {})
    assert auto() is triton


def test_a_result_in_the_repository_counts_until_the_user_has_one(a100):
    tuning.save(a100, FORMS, {}).parent.rename(tuning.KEPT)
    assert auto() is cuda
    tuning.save(a100, [], {})
    assert auto() is triton


def test_a_result_does_not_outlive_the_extension(a100, monkeypatch):
    tuning.save(a100, FORMS, {})
    with monkeypatch.context() as patch:
        patch.setattr(cuda.extension, "why_missing", lambda: "its kernels are not built")
        assert auto() is triton


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[: len(text) // 2],
    "binary": lambda text: b"\xff\xfe\x00\x9f\x80",
    "deep": lambda text: b"[" * 100_000,
    "a list": lambda text: b"[]",
    "no list of forms": edited(cuda=7),
    "a later version": edited(version=tuning.VERSION + 1),
    "other kernels": edited(kernels="0" * 16),
    "another architecture": edited(arch="sm_86"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_file_that_cannot_be_used_costs_one_warning(a100, damage):
    path = tuning.save(a100, FORMS, {})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="Run `packattn tune` again") as caught:
        assert (auto(), tuning.cuda_forms(a100)) == (triton, frozenset())
    assert len(caught) == 1


def test_a_directory_in_the_files_place(a100, capsys):
    tuning.user_file(a100).mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="ignoring"):
        assert auto() is triton
    assert main(["tune", "--device", "cpu"]) == 2
    assert "cannot write" in capsys.readouterr().err


def test_a_reader_among_writers_always_sees_a_whole_file(a100):
    def write(winners):
        for _ in range(100):
            tuning.save(a100, winners, {"padding": "x" * 100_000})

    path = tuning.save(a100, FORMS, {})
    writers = [threading.Thread(target=write, args=[forms]) for forms in (FORMS, [FORM])]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for writer in writers:
            writer.start()
        while True:
            assert auto() is cuda
            if not any(writer.is_alive() for writer in writers):
                break
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("trial", "time_limit", "message"),
    [
        (partial(int, "x"), 120, "ValueError: invalid literal"),
        (partial(os._exit, 3), 120, "ended with status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), 120, "ended with signal 9"),
        (partial(time.sleep, 600), 0.5, "did not finish within 0.5 s"),
    ],
)
def test_a_trial_that_raises_crashes_or_hangs(trial, time_limit, message):
    with pytest.raises(trials.Failed, match=message):
        trials.isolated(trial, time_limit)


def test_the_timing_trial_in_a_process_of_its_own():
    trial = partial(trials.time, ["torch"], CPU, [FORM], tokens=32, heads=4)
    seconds = trials.isolated(trial, 120)[FORM]["torch"]
    assert tuple(seconds) == trials.WORKLOADS
    assert min(seconds.values()) > 0


def test_the_checking_trial_passes_the_kernels_and_catches_a_fault(a100, monkeypatch):
    form = FORM._replace(grouped=False)
    trials.check("cuda", CPU, [form])
    forward = cuda.forward
    monkeypatch.setattr(cuda, "forward", lambda call: forward(call._replace(window_right=1)))
    with pytest.raises(Mismatch, match="bfloat16, head size 64, equal heads: out"):
        trials.check("cuda", CPU, [form])


def tune(monkeypatch, failing=()):
    """With made-up trials: cuda is twice as fast but on the longest set, at head size 64 only."""

    def isolated(trial, time_limit):
        assert time_limit == 7
        if ("timing" if trial.func is trials.time else trial.args[0]) in failing:
            raise trials.Failed("planted")
        if trial.func is trials.check:
            return None
        times = {"triton": [2, 2, 2, 100], 64: [1, 1, 1, 200], 128: [3, 3, 3, 90]}
        return {
            form: {
                name: dict(zip(trials.WORKLOADS, times.get(name, times[form.dim]), strict=True))
                for name in trial.args[0]
            }
            for form in FORMS
        }

    monkeypatch.setattr(trials, "isolated", isolated)
    status = main(["tune", "--device", "cpu", "--time-limit", "7"])
    return status, {form.dim for form in FORMS if auto(form) is cuda}


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        ([], (0, {64})),
        (["cuda"], (1, set())),
        (["triton"], (1, {64, 128})),
        (["cuda", "triton"], (1, set())),
        (["timing"], (1, set())),
    ],
)
def test_the_command_replaces_the_choice(a100, monkeypatch, capsys, failing, expected):
    tuning.save(a100, FORMS[-1:], {})
    assert tune(monkeypatch, failing) == expected
    printed = capsys.readouterr().out
    assert str(tuning.user_file(a100)) in printed
    assert all(f"{name}: FAILED: planted" in printed for name in failing)


def test_the_command_needs_a_gpu(capsys):
    assert main(["tune", "--device", "cpu"]) == 2
    assert "it needs an NVIDIA GPU" in capsys.readouterr().err
