import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from emulator import extension
from examples import demo, emulated, gpt, text, tuned
from packattn.backends import cuda, gpu, tuning
from tests.targets import Target
from tools.prerequisites import TO_EMULATE, why_missing

CPU = torch.device("cpu")
# The archs of the other tests, so that nothing is compiled twice.
ARCHS = os.environ.get("PACKATTN_CUDA_ARCHS") or ",".join(map(str, extension.ARCHS))


def test_the_demo_on_a_users_file(tmp_path):
    path = tmp_path / "text"
    path.write_text("One short paragraph.\n\nAnother, which is\nlonger than the first.\n\nÉté.\n")
    done = subprocess.run(
        [sys.executable, "-m", "examples.demo", path, "--steps", "3"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PACKATTN_CUDA_ARCHS": ARCHS, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 documents" in done.stdout
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line}
    for backend, tools in TO_EMULATE.items():
        reason, launches = why_missing(*tools), rows[backend].split()[-1]
        assert reason in rows[backend] if reason else int(launches) >= 4


FAULTS = {
    "none": lambda backward: backward,
    "dQ 5% too large": lambda backward: (
        lambda *given: (found := backward(*given))._replace(q=found.q * 1.05)
    ),
    "dK is NaN": lambda backward: (
        lambda *given: (found := backward(*given))._replace(k=found.k * torch.nan)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_demos_comparison_finds_a_fault(monkeypatch, fault):
    with Target("cuda", "emulated", "sm_90").running():
        monkeypatch.setenv("PACKATTN_CUDA_ARCHS", ARCHS)
    monkeypatch.setattr(emulated, "TO_EMULATE", {"cuda": ()})
    monkeypatch.setattr(cuda, "backward", FAULTS[fault](cuda.backward))
    torch.manual_seed(0)
    model = gpt.GPT(256, 64, heads=1, layers=1, positions=32)
    batch = [torch.tensor(list(words)) for words in (b"Two short texts", b"share one row.")]
    agree = emulated.compare_kernels(model, lambda it, on: demo.packed_loss(it, batch, on))
    assert agree == (fault == "none")


@pytest.fixture
def tunes(tmp_path, monkeypatch):
    """On an emulated H100, the demo's commands. Each is recorded, and fails."""
    with Target("cuda", "emulated", "sm_90").running():
        commands = []

        def run(command):
            commands.append(command)
            return subprocess.CompletedProcess(command, 1)

        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(tuning, "KEPT", tmp_path / "kept")
        monkeypatch.setattr(tuned.subprocess, "run", run)
        yield commands
        tuning.load.cache_clear()


@pytest.mark.filterwarnings("ignore:packattn is ignoring")
@pytest.mark.parametrize(
    ("winners", "edit", "is_usable"),
    [
        (tuning.KEYS, {}, True),
        ((), {}, True),
        ((), {"kernels": None}, False),
        (tuning.KEYS, {"version": 0}, False),
    ],
)
def test_the_demo_tunes_unless_this_build_has_a_verdict(tunes, capsys, winners, edit, is_usable):
    path = tuning.save(gpu.driver.describe(CPU), tuning.Choice(frozenset(winners)), {})
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    tuned.tune_once(CPU)
    assert [command[3] for command in tunes] == ([] if is_usable else ["tune"])
    assert ("`packattn tune` failed. Going on" in capsys.readouterr().out) != is_usable


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_the_demo_takes_autos_choice(tunes, monkeypatch, backend):
    monkeypatch.setattr(tuning, "prefers_cuda", lambda *_: backend == "cuda")
    assert tuned.chosen_backend(CPU, heads=8, head_dim=64) == backend


def test_the_plain_gpt(capsys):
    gpt.main()
    assert "equal" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"ab\ncd\n", b"ab\r\n \r\ncd", b"\n\nab\n\n\n\ncd\n\n"])
def test_documents_in_a_file(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert text.paragraphs(tmp_path / "text") == [b"ab", b"cd"]
