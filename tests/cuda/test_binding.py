"""The module that ships: it loads anywhere, and refuses what would fault."""

import os
import subprocess
import sys

import pytest
import torch

import emulator
import packattn
from emulator import build, extension
from packattn.backends import gpu
from packattn.backends.cuda import compiler

ALIGNED = (4096, 0, 128, 128)
ARGUMENTS = {
    "device": (-1, 80, 108, 166912, 0),
    "is_bf16": True,
    "tokens": 8,
    "row_length": 8,
    "heads": 1,
    "kv_heads": 1,
    "dim": 64,
    **dict.fromkeys("qkv", ALIGNED),
    "offsets": 4096,
    "used": 0,
    "slots": 1,
    "window_left": -1,
    "window_right": 0,
    "scale": 1.0,
    "deterministic": True,
}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    path = tmp_path_factory.mktemp("shipped") / "_C.so"
    compiler.link(compiler.require_nvcc(), extension.objects(), path)
    return path


def test_it_depends_on_neither_torch_nor_a_cuda_library(shipped):
    needed = [
        line for line in build.run(["readelf", "-d", str(shipped)]).splitlines() if "NEEDED" in line
    ]
    assert needed
    assert not [line for line in needed if any(name in line for name in ("torch", "c10", "libcu"))]
    exported = build.run(["nm", "-D", "--defined-only", str(shipped)])
    assert "PyInit__C" in exported
    assert " cuda" not in exported, "its runtime would compete with torch's"


def test_it_imports_with_no_gpu_and_no_torch_and_reports_cudas_error(shipped):
    program = (
        "import sys, _C\n"
        "assert 'torch' not in sys.modules\n"
        f"_C.Call(*{tuple(ARGUMENTS.values())}).forward(4096, 4096)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=shipped.parent,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert "RuntimeError: packattn could not launch a kernel: " in done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 96}, "dim must be 64 or 128"),
        ({"heads": 3, "kv_heads": 2}, "heads must be a positive multiple of kv_heads"),
        ({"row_length": 3}, "tokens must be a positive multiple of row_length"),
        ({"heads": 2**28}, "must be below INDEX_LIMIT"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"k": (4098, 0, 128, 128)}, "k must be aligned"),
        ({"v": (4096, 0, 136, 128)}, "v must have strides that are multiples of 16"),
        ({"offsets": 0}, "offsets must not be null"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with extension.installed() as module, pytest.raises(ValueError, match=message):
        module.Call(*(ARGUMENTS | change).values())


def test_a_failed_call_to_the_runtime_is_raised(monkeypatch):
    """The GPU is said to have an A100's shared memory, and has an L4's."""
    x = torch.zeros(800, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    a100 = gpu.Gpu("A100", "sm_80", 108, 166912)

    def differentiate():
        with emulator.gpu("sm_89"), extension.installed():
            monkeypatch.setattr(gpu.driver, "describe", lambda _: a100)
            out = packattn.attention(x, x, x, [0, 800], deterministic=False, backend="cuda")
            out.backward(x)

    with pytest.raises(RuntimeError, match="could not reserve shared memory"):
        differentiate()
