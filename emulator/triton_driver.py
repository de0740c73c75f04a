"""A stand-in for Triton's GPU driver. Triton compiles as for the real GPU, and launches here."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime.cache import get_cache_manager

from emulator import binaries, ptx, runtime, targets, tensor_map
from emulator.device import Allocation, StandInGpu
from emulator.errors import LaunchError, NotEmulatedError
from emulator.program import Program

_SCALARS = {"fp32": "f", "f32": "f", "fp64": "d", "fp16": "e"}
# PTX wants a proxy fence between cp.async and wgmma. Triton 3.9 emits one, and 3.6 never does.
_FENCES_COPIES = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


class StandInDriver:
    """Serves as `triton.runtime.driver.active`, and as its `utils`.

    Launches run on `emulated`. If that is None, they do nothing.
    """

    def __init__(self, gpu: targets.GpuModel, emulated: StandInGpu[Any] | None) -> None:
        self.gpu, self.emulated = gpu, emulated
        self.utils, self.launcher_cls = self, _Launcher

    def get_current_target(self) -> Any:
        if self.gpu.is_nvidia:
            return GPUTarget("cuda", self.gpu.capability, 32)
        return GPUTarget("hip", self.gpu.arch, 64)

    def get_current_device(self) -> int:
        """Triton keeps compiled kernels by device, so each architecture has an index of its own."""
        return 1000 + list(targets.GPU_MODELS).index(self.gpu.arch)

    def get_current_stream(self, device: int | None = None) -> StandInGpu[Any] | None:
        """The emulated GPU travels as the stream, because Triton's cached launchers outlive it."""
        return self.emulated

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": self.gpu.shared_memory,
            "multiprocessor_count": self.gpu.multiprocessors,
            "max_num_regs": targets.REGISTER_FILE,
            "warpSize": self.get_current_target().warp_size,
        }

    def load_binary(self, *unused: object) -> tuple[None, None, int, int, int]:
        """With no module handle, Triton has nothing to unload once this driver is gone."""
        return None, None, 0, 0, targets.MAX_THREADS


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._types, self._metadata = tuple(source.signature.values()), metadata

    def __call__(self, x: int, y: int, z: int, device: StandInGpu[Any] | None, *rest: Any) -> None:
        metadata = self._metadata
        if device is None or x * y * z == 0:  # Triton's own launcher also skips an empty grid
            return
        if metadata.num_ctas > 1 or metadata.global_scratch_size or metadata.profile_scratch_size:
            raise NotEmulatedError(f"{metadata.name}: clusters and scratch memory are not emulated")
        program = _program(metadata.hash, metadata.name)
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        # The function, two sets of metadata and two hooks come before the kernel's arguments.
        values = [*_flattened(self._types, rest[5:], descriptors), 0, 0]  # and no scratch memory
        sizes = [parameter.size for parameter in program.entry.parameters]
        if len(values) != len(sizes):
            raise LaunchError(f"{program.name} takes {len(sizes)} arguments, not {len(values)}")
        device.launch(
            program,
            (x, y, z),
            (32 * metadata.num_warps, 1, 1),
            metadata.shared,
            list(map(_packed, values, sizes)),
            _allocations(self._types, rest[5:]),
            copies_need_fence=_FENCES_COPIES,
        )


@cache
def _program(key: str, name: str) -> Program:
    files = get_cache_manager(key).get_group(f"{name[:150]}.json")
    text, cubin = (Path(files[f"{name[:150]}.{suffix}"]) for suffix in ("ptx", "cubin"))
    entry = ptx.PtxModule(text.read_text()).entries[name]
    return Program(entry, binaries.register_counts(cubin)[name, ""])


def _flattened(types: Any, value: Any, descriptors: Iterator[Any]) -> Iterator[int | bytes]:
    if isinstance(types, tuple):
        for each_type, each_value in zip(types, value, strict=True):
            yield from _flattened(each_type, each_value, descriptors)
    elif types.startswith("tensordesc"):
        yield from (_tensor_map(value, next(descriptors, None)), *value.shape, *value.strides)
    elif types.startswith("*"):
        yield value.data_ptr() if hasattr(value, "data_ptr") else value or 0
    elif types in _SCALARS:
        yield struct.pack(_SCALARS[types], value)
    elif types != "constexpr":
        yield int(value)


def _tensor_map(descriptor: Any, facts: dict[str, Any] | None) -> bytes:
    if facts is None:
        raise NotEmulatedError("tensor descriptors are emulated only where they become TMA")
    return tensor_map.encode(
        TMA_DTYPE_DEVICE_TO_HOST[facts["elem_type"]],
        descriptor.base.data_ptr(),
        descriptor.shape[::-1],
        [stride * facts["elem_size"] for stride in descriptor.strides[-2::-1]],
        facts["block_size"][::-1],
        swizzle=facts["swizzle"],
        fill=descriptor.padding == "nan",
    )


def _packed(value: int | bytes, size: int) -> bytes:
    return value if isinstance(value, bytes) else value.to_bytes(size, "little", signed=value < 0)


def _allocations(types: Any, value: Any) -> Iterator[Allocation]:
    """A kernel may address the storage of the tensors that it was given, and no other."""
    if isinstance(types, tuple):
        for each_type, each_value in zip(types, value, strict=True):
            yield from _allocations(each_type, each_value)
    elif types.startswith("*") and isinstance(value, int):
        yield from runtime.allocations_at(value)
    elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
        yield tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
