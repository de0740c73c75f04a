"""What a GPU and its driver may get wrong, and which kernels each GPU is given."""

import os
import struct
import subprocess
import sys

import pytest
import torch

from emulator import EmulatedGpu, tensor_map
from packattn import backends
from packattn.arguments import build_call
from packattn.backends import cuda, tuning
from packattn.backends.cuda import compiler, extension, launch, support
from tests.contract.helpers import matches_reference
from tests.targets import Target

CPU = torch.device("cpu")
HOPPER = Target("cuda", "emulated", "sm_90")


@pytest.fixture(autouse=True)
def _clear_caches():
    cached = support.kernel_capability, support.why_unsupported, launch._gpu, launch._setup
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.fixture
def hopper():
    with HOPPER.running() as emulated:
        yield emulated


def pretend(monkeypatch, **attributes):
    for name, value in attributes.items():
        monkeypatch.setattr(extension.load(), name, value)


@pytest.mark.parametrize(
    ("arch", "archs", "driver", "needed"),
    [
        ("sm_90", "90", 12080, "13.0"),
        ("sm_90", "90", 13000, None),
        ("sm_89", "80", 13000, None),
        ("sm_90", "80", 13000, "13.2"),  # from here on the driver has to compile PTX
        ("sm_100", "80 90 120", 13010, "13.2"),
        ("sm_100", "80 90 120", 13020, None),
    ],
)
def test_the_driver_that_a_module_needs(hopper, monkeypatch, arch, archs, driver, needed):
    pretend(monkeypatch, CUDA_VERSION=13020, ARCHS=archs, driver_version=lambda: driver)
    reason = support.why_unsupported(extension.load(), arch)
    assert f"need a driver for CUDA {needed}," in reason if needed else reason is None


def test_auto_falls_back_from_an_old_driver_and_asks_it_once(hopper, monkeypatch):
    asked = []
    pretend(monkeypatch, driver_version=lambda: asked.append(1) or 11080)
    monkeypatch.setattr(tuning, "prefers_cuda", lambda *_: True)
    x = torch.zeros(4, 1, 64, dtype=torch.bfloat16)
    call = build_call(x, x, x, [0, 4])
    assert backends.choose(call) is backends.triton
    with pytest.raises(ValueError, match=r"this one is for 11\.8\. Upgrade the driver"):
        backends.choose(call._replace(backend="cuda"))
    assert asked == [1]


def test_an_old_nvccs_module_warns_and_runs_the_sm_80_kernels(hopper, monkeypatch):
    pretend(monkeypatch, CUDA_VERSION=12040)
    config = HOPPER.config()
    with pytest.warns(RuntimeWarning, match=r"nvcc 12\.8 or later.*built with 12\.4") as caught:
        matches_reference(config, config.inputs(90), [0, 5, 90])
    assert len(caught) == 1
    assert {"sm80" in kernel.name for kernel in hopper.launches if kernel.tensor_flops} == {True}


FORCED = """
import torch
from packattn.backends import cuda
from tests.contract.helpers import matches_reference
from tests.targets import Target

target = Target("cuda", "emulated", "sm_90")
with target.running() as gpu:
    cuda.probe_tma(torch.device("cpu"))
    matches_reference(target.config(), target.config().inputs(90), [0, 5, 90])
    assert {"sm80" in launch.name for launch in gpu.launches if launch.tensor_flops} == {True}
    print(cuda.extension.load().SOURCE_DIGEST)
"""


def with_kernels(choice, program):
    return subprocess.run(
        [sys.executable, "-c", program],
        cwd=compiler.SOURCES.parent,
        env=os.environ | {"PACKATTN_CUDA_KERNELS": choice},
        capture_output=True,
        text=True,
    )


def test_sm_80_kernels_on_request_have_a_digest_of_their_own(hopper):
    done = with_kernels("sm80", FORCED)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() not in ("", extension.load().SOURCE_DIGEST)


def test_an_unknown_set_of_kernels_is_refused():
    done = with_kernels("sm_80", "from packattn.backends import cuda; cuda.extension.why_missing()")
    assert "ValueError: PACKATTN_CUDA_KERNELS must be auto or sm80, got 'sm_80'" in done.stderr


@pytest.mark.parametrize(
    ("tokens", "heads", "is_large"),
    [(1, 1, False), (1023, 1, False), (1024, 1, True), (9, 128, True)],
)
def test_maps_of_tensors_under_128_kb_lose_bit_21(hopper, monkeypatch, tokens, heads, is_large):
    """With its repeated axis counted, the map of 1,023 tokens would span more than that."""
    sent = []
    monkeypatch.setattr(EmulatedGpu, "launch", lambda *arguments, **_: sent.extend(arguments[5]))
    x = torch.zeros(tokens, heads, 64, dtype=torch.bfloat16)
    cuda.forward(build_call(x, x, x, [0, tokens]))
    # A map is aligned to 64 bytes, and starts with its tensor's address.
    heads_of_maps = [
        struct.unpack_from("QQ", argument, at)
        for argument in sent
        for at in range(0, len(argument) - 127, 64)
        if argument[at + 64 : at + 128] == bytes(64)
    ]
    words = [word for address, word in heads_of_maps if address == x.data_ptr()]
    assert [word & tensor_map.LARGE_TENSOR_BIT for word in words] == [
        tensor_map.LARGE_TENSOR_BIT * is_large
    ] * 3


def test_the_tma_probe_passes(hopper):
    cuda.probe_tma(CPU)
    assert sum(launch.tensor_flops > 0 for launch in hopper.launches) == 2


def test_the_tma_probe_does_nothing_elsewhere():
    cuda.probe_tma(CPU)
    with Target("cuda", "emulated", "sm_80").running() as a100:
        cuda.probe_tma(CPU)
    assert not a100.launches


def test_the_tma_probe_names_a_negative_coordinate_that_fills_wrongly(hopper, monkeypatch):
    """Rows out of bounds arrive as NaN. Only a negative coordinate makes any."""
    encode = tensor_map.encode
    monkeypatch.setattr(tensor_map, "encode", lambda *a, **k: encode(*a, **k | {"fill": 1}))
    with pytest.raises(RuntimeError, match=r"negative coordinate on a repeated axis.*NaN"):
        cuda.probe_tma(CPU)


def test_the_tma_probe_does_not_blame_it_for_another_fault(hopper, monkeypatch):
    forward = launch.forward
    monkeypatch.setattr(launch, "forward", lambda call: forward(call._replace(v=call.k)))
    with pytest.raises(RuntimeError, match=r"fails on whole tiles.*off by"):
        cuda.probe_tma(CPU)
