"""Runs the whole host path with no GPU, on a CUDA driver that only counts its calls.

Triton's own launcher loads driver.cpp as `libcuda.so.1`. The extension's own object files are
linked with it in place of the CUDA runtime. Tensors are on the CPU, and no kernel runs.
"""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from emulator import build
from emulator.targets import GPU_MODELS
from packattn.backends import gpu
from packattn.backends.cuda import compiler, extension, support

_DRIVER = "libcuda.so.1"
_libraries: list[ctypes.CDLL] = []  # each has counters of its own


def environment() -> dict[str, str]:
    """What a process must start with, so that it finds this driver even beside a real one."""
    folder = str(_link(_DRIVER, []).parent)
    others = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    return {
        "LD_LIBRARY_PATH": ":".join(dict.fromkeys([folder, *others])),
        "TRITON_LIBCUDA_PATH": folder,
    }


def install(arch: str) -> None:
    """For the rest of this process, CPU tensors are on a GPU of `arch`, with this driver."""
    library = ctypes.CDLL(_DRIVER)
    if not hasattr(library, "null_driver_calls"):
        raise RuntimeError("the real CUDA driver is loaded. Start the process with `environment()`")
    _libraries.append(library)
    model = GPU_MODELS[arch]
    gpu.driver = _NullGpuDriver(
        gpu.Gpu(model.model, arch, model.multiprocessors, model.shared_memory)
    )
    triton.runtime.driver.set_active(_NullTritonDriver(model.capability))


def install_extension() -> None:
    """Has the `cuda` backend use this driver too. Raises `BuildError` if there is no nvcc."""
    nvcc = compiler.require_nvcc()
    # The archs of the module in use, if there is one, because its object files already exist.
    is_built = extension.why_missing() is None
    archs = support.built_archs(extension.load()) if is_built else compiler.choose_archs(nvcc)
    path = _link("_C.so", compiler.compile_objects(nvcc, archs))
    module = extension.open_module(path)
    _libraries.append(ctypes.CDLL(str(path)))
    mock.patch.multiple(extension, load=lambda: module, why_missing=lambda: None).start()


def calls() -> Counter[str]:
    """How often each function has been called so far."""
    found: Counter[str] = Counter()
    for library in _libraries:
        library.null_driver_calls.restype = ctypes.c_char_p
        for function, count in map(str.split, library.null_driver_calls().decode().splitlines()):
            found[function] += int(count)
    return found


def _link(name: str, objects: list[Path]) -> Path:
    objects = [*objects, *_own_objects()]
    compiler_and_flags = os.environ.get("CXX") or "g++", "-shared", f"-Wl,-Bsymbolic,-soname,{name}"
    return build.made(name, [*compiler_and_flags, *map(str, objects)], objects)


@cache
def _own_objects() -> list[Path]:
    return build.compile_directory(Path(__file__).parent)


class _NullGpuDriver(gpu.GpuDriver):
    def __init__(self, target: gpu.Gpu) -> None:
        super().__init__()
        self._known[torch.device("cpu")] = target

    def stream(self, device: torch.device) -> int:
        return 0


class _NullTritonDriver(CudaDriver):  # type: ignore[misc]
    """Triton's own, but for the three questions that it puts to `torch.cuda`."""

    def __init__(self, capability: int) -> None:
        super().__init__()
        self.get_device_capability = lambda device: divmod(capability, 10)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
