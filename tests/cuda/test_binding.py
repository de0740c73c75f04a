"""The module that ships: it loads anywhere, takes options by name, and refuses bad arguments."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import emulator
import packattn
from emulator import build, extension
from packattn.backends import cuda, gpu
from packattn.backends.call import OPTIONS, Call
from packattn.backends.cuda import compiler, launch

GPU = {"index": -1, "capability": 80, "multiprocessors": 108, "shared_memory": 166912}
SHAPES = {
    "is_bf16": True,
    "tokens": 8,
    "row_length": 8,
    "heads": 1,
    "kv_heads": 1,
    "head_dim": 64,
    "num_segments": 1,
    "has_sinks": False,
    **{f"{name}_strides": (0, 128, 128) for name in "qkv"},
}
SETUP = SHAPES | {
    "scale": 1.0,
    "window_left": -1,
    "window_right": 0,
    "softcap": 0.0,
    "deterministic": True,
}
INPUTS = {"q": 4096, "k": 4096, "v": 4096, "cu_seqlens_q": 4096, "seqused_q": 0, "sinks": 0}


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
        f"setup = _C.CudaSetup(_C.CudaGpu(**{GPU}), **{SETUP})\n"
        f"setup.forward(0, {tuple(INPUTS.values())}, out=4096, lse=4096, workspace=0)"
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
        ({"head_dim": 80}, "head_dim must be 64, 96 or 128"),
        ({"softcap": -1.0}, "softcap must be finite in float32, and not negative"),
        ({"has_sinks": True}, "sinks must not be null"),
        ({"heads": 3, "kv_heads": 2}, "heads must be a positive multiple of kv_heads"),
        ({"row_length": 3}, "tokens must be a positive multiple of row_length"),
        ({"heads": 2**28}, "must be below INDEX_LIMIT"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"k": 4098}, "k must be aligned"),
        ({"v_strides": (0, 136, 128)}, "v must have strides that are multiples of 16"),
        ({"cu_seqlens_q": 0}, "cu_seqlens_q must not be null"),
    ],
)
def test_bad_arguments_are_named(change, message):
    setup, inputs = ({name: change.get(name, x) for name, x in d.items()} for d in (SETUP, INPUTS))
    with extension.installed() as module, pytest.raises(ValueError, match=message):
        module.CudaSetup(module.CudaGpu(**GPU), **setup).forward(0, (*inputs.values(),), 16, 16, 0)


def test_the_binding_takes_exactly_the_options_that_the_backend_declares():
    with extension.installed() as module:
        signature = module.CudaSetup.__init__.__doc__
    _, _, keyword_only = signature.partition(", *, ")
    assert set(re.findall(r"(\w+): ", keyword_only)) == SHAPES.keys() | set(launch.SCALAR_OPTIONS)
    assert set(cuda.SUPPORTS) == set(launch.SCALAR_OPTIONS) | (INPUTS.keys() & OPTIONS.keys())


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_every_supported_option_reaches_the_binding_under_its_name(monkeypatch, direction):
    seqused = torch.tensor([7], dtype=torch.int32)
    tensors = {"seqused_q": seqused, "sinks": torch.ones(1)}
    options = tensors | {
        "softcap": 2.0,
        "scale": 0.25,
        "window_left": 3,
        "window_right": 5,
        "deterministic": False,
    }
    assert options.keys() == set(cuda.SUPPORTS), "give each option a value here"
    assert all(value != OPTIONS[name] for name, value in options.items())
    x = torch.zeros(8, 1, 64, dtype=torch.bfloat16)
    call = Call(q=x, k=x, v=x, cu_seqlens_q=torch.tensor([0, 8], dtype=torch.int32), **options)
    saved = {"out": x, "lse": torch.zeros(1, 8), "d_out": x, "d_lse": None}

    with emulator.gpu("sm_80"), extension.installed() as module:
        launch._setup.cache_clear()
        run = mock.Mock(wraps=getattr(module.CudaSetup, direction))
        monkeypatch.setattr(module.CudaSetup, direction, lambda *arguments: run(*arguments))
        monkeypatch.setattr(module, "CudaSetup", set_up := mock.Mock(wraps=module.CudaSetup))
        cuda.forward(call) if direction == "forward" else cuda.backward(call, **saved)

    _, _, inputs, *_ = run.call_args.args
    received = set_up.call_args.kwargs | dict(zip(INPUTS, inputs, strict=True))
    assert {name: received[name] for name in options} == options | {
        name: x.data_ptr() for name, x in tensors.items()
    }


def test_a_failed_call_to_the_runtime_is_raised(monkeypatch):
    """The driver reports an A100's shared memory, but the emulated GPU has only an L4's."""
    x = torch.zeros(800, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    a100 = gpu.Gpu("A100", "sm_80", 108, 166912)

    def differentiate():
        with emulator.gpu("sm_89"), extension.installed():
            monkeypatch.setattr(gpu.driver, "describe", lambda _: a100)
            out = packattn.attention(x, x, x, [0, 800], deterministic=False, backend="cuda")
            out.backward(x)

    with pytest.raises(RuntimeError, match="could not reserve shared memory"):
        differentiate()
