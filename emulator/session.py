"""Puts a stand-in GPU where Triton, packattn and linked CUDA code look for a real one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton

from emulator import runtime
from emulator.device import EmulatedGpu, StandInGpu
from emulator.errors import EmulationError
from emulator.simulation import SimulatedGpu
from emulator.targets import GPU_MODELS, TARGETS, GpuModel
from emulator.triton_driver import StandInDriver
from packattn.backends import gpu as packattn_gpu


@contextmanager
def gpu(arch: str, *, seed: int = 0, instruction_limit: int = 2**27) -> Iterator[EmulatedGpu]:
    """Within the block, GPU kernels on CPU tensors are compiled for `arch` and emulated.

    `seed` chooses the order of blocks and warps. A block that runs more than `instruction_limit`
    warp instructions counts as hung.
    """
    device = EmulatedGpu(_target(arch), seed, instruction_limit)
    with _installed(device):
        yield device


@contextmanager
def simulated_gpu(arch: str) -> Iterator[SimulatedGpu]:
    """Like `gpu`, but each launch gives its schedule, and leaves garbage in place of results."""
    device = SimulatedGpu(_target(arch), seed=0, instruction_limit=2**32)
    with _installed(device):
        yield device


@contextmanager
def compile_only(arch: str) -> Iterator[None]:
    """Within the block, Triton kernels on CPU tensors are compiled for `arch`, and never run."""
    if arch not in GPU_MODELS:
        raise ValueError(f"arch must be one of {', '.join(GPU_MODELS)}, not {arch!r}")
    with _drivers(GPU_MODELS[arch], emulated=None):
        yield


def _target(arch: str) -> GpuModel:
    if arch not in TARGETS:
        raise ValueError(f"arch must be one of {', '.join(TARGETS)}, not {arch!r}")
    return TARGETS[arch]


@contextmanager
def _installed(device: StandInGpu[Any]) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise EmulationError("with TRITON_INTERPRET set, Triton compiles no PTX to emulate")
    with _drivers(device.target, device), runtime.attached(device), _fresh_memory_holds_nan():
        yield


@contextmanager
def _drivers(model: GpuModel, emulated: StandInGpu[Any] | None) -> Iterator[None]:
    with (
        mock.patch.object(triton.runtime.driver, "_active", StandInDriver(model, emulated)),
        mock.patch.object(packattn_gpu, "driver", _CpuAsGpuDriver(model)),
    ):
        yield


class _CpuAsGpuDriver(packattn_gpu.GpuDriver):
    """Tells packattn's backends that CPU tensors are on this GPU."""

    def __init__(self, gpu: GpuModel) -> None:
        super().__init__()
        self._known[torch.device("cpu")] = packattn_gpu.Gpu(
            f"emulated {gpu.model}", gpu.arch, gpu.multiprocessors, gpu.shared_memory
        )

    def stream(self, device: torch.device) -> int:
        return 0


@contextmanager
def _fresh_memory_holds_nan() -> Iterator[None]:
    """In its deterministic mode, torch fills `empty` tensors with NaN or the largest integer."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter also imports and reconfigures Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=only_warned or not was_on)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)
