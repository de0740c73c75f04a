"""`auto`, and what the package does where Triton or a GPU is missing."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import packattn
from packattn import backends
from packattn.backends import gpu
from tests.skips import needs


def python(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arch", "head_dim", "reason"),
    [("sm_75", 8, "sm_80 or later"), ("sm_80", 512, "head dims up to 256 in float32")],
)
def test_falling_back_on_a_gpu_warns_once(monkeypatch, arch, head_dim, reason):
    needs("triton")
    monkeypatch.setattr(gpu.driver, "describe", lambda _: gpu.Gpu("test GPU", arch, 1, 0))
    monkeypatch.setattr(backends.triton, "_why_not_startable", lambda: None)
    monkeypatch.setattr(backends, "_warned", set())
    x = torch.randn(4, 1, head_dim)
    with pytest.warns(RuntimeWarning, match=reason):
        out = packattn.attention(x, x, x, [0, 4])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(out, packattn.attention(x, x, x, [0, 4]))
    with pytest.raises(ValueError, match=reason):
        packattn.attention(x, x, x, [0, 4], backend="triton")


def test_importing_starts_nothing():
    python(
        "import sys, torch, packattn\n"
        "assert not {'triton', 'transformers'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )


ON_AN_A100 = """
import torch, packattn
from packattn.backends import gpu
gpu.driver.describe = lambda _: gpu.Gpu("A100", "sm_80", 108, 0)
x = torch.ones(4, 1, 8)
assert torch.equal(packattn.attention(x, x, x, [0, 4]), x)
"""


def test_without_triton():
    assert "Triton cannot be imported" in python(
        "import sys; sys.modules['triton'] = None" + ON_AN_A100
    )


def test_where_triton_cannot_start(tmp_path):
    needs("triton")
    printed = python(ON_AN_A100, CC=str(tmp_path / "no-compiler"), TRITON_CACHE_DIR=str(tmp_path))
    assert "Triton cannot start; it needs a C compiler" in printed
