"""Runs CUDA C++ on the emulator, host code included, by standing in for the CUDA runtime.

    path = emulator.link(objects, "_C.so")  # the object files that nvcc made, unchanged
    module = ...                            # import it, or open it with ctypes
    with emulator.gpu("sm_80") as gpu:
        module.forward(x.data_ptr())

The objects must embed PTX (`code=compute_80`). A launch takes the newest PTX that the emulated GPU
can run, and its register count from the machine code for that GPU, if there is any.

Kernels can address the live CPU tensors whose `data_ptr()` was taken inside `emulator.gpu`.

A failed check comes back to the host code as a CUDA error, and `cudaGetErrorString` gives its text.
When the `emulator.gpu` block ends, the first such error is raised under its own class if nothing
else was, so host code cannot drop it.

`cudart/runtime.cpp` has the functions that exist. `cudaGetDriverEntryPoint` finds
`cuTensorMapEncodeTiled`. Any other is an undefined symbol, which `link` reports by name.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from emulator import binaries, build, ptx, targets, tensor_map
from emulator.device import Allocation, StandInGpu
from emulator.errors import AccessError, EmulationError, LaunchError, NotEmulatedError
from emulator.program import Program

# Of cudaFuncAttribute. The carveout is a hint, and no launch with clusters is emulated.
_MAX_DYNAMIC_SHARED_MEMORY = 8
_WITHOUT_EFFECT = _SHARED_MEMORY_CARVEOUT, _NON_PORTABLE_CLUSTER_SIZE = 9, 14


@dataclass
class _Context:
    """What the runtime knows during one `emulator.gpu` block."""

    device: StandInGpu[Any]
    storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = field(
        default_factory=weakref.WeakValueDictionary
    )
    errors: list[Exception] = field(default_factory=list)

    def allocations(self) -> list[Allocation]:
        return [(storage.data_ptr(), storage.nbytes()) for storage in self.storages.values()]


_contexts: list[_Context] = []
_libraries: dict[Path, _Library] = {}


def link(
    objects: Iterable[Path],
    name: str = "kernels.so",
    *,
    ptx_files: Iterable[Path] = (),
    **checks: bool,
) -> Path:
    """Links `objects` into a shared library called `name`, ready for this process to load.

    `ptx_files` hold the kernels that they get from `cudaLibraryGetKernel`. A cubin beside one, of
    the same stem, gives their register counts. `checks` go to each launch on the device.
    """
    objects = list(objects)
    runtime = build.compile_directory(Path(__file__).parent / "cudart")
    path = build.shared_library(name, [*objects, *runtime])
    if path not in _libraries:
        _libraries[path] = _Library(path, ptx_files, checks)
    return path


def allocations_at(address: int) -> list[Allocation]:
    """The storage that `address` lies in, if a tensor's `data_ptr()` was taken from it."""
    return [span for span in _contexts[-1].allocations() if 0 <= address - span[0] < span[1]]


@contextmanager
def attached(device: StandInGpu[Any]) -> Iterator[None]:
    context, data_ptr = _Context(device), torch.Tensor.data_ptr

    def recording_data_ptr(tensor: torch.Tensor) -> int:
        address = data_ptr(tensor)
        if address and tensor.is_cpu:
            context.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return address

    _contexts.append(context)
    try:
        with mock.patch.object(torch.Tensor, "data_ptr", recording_data_ptr):
            yield
    finally:
        _contexts.pop()
    if context.errors:
        raise context.errors[0]


class _Library:
    """The kernels of one shared library, and the functions of `Host` in cudart/runtime.cpp."""

    def __init__(self, path: Path, ptx_files: Iterable[Path], checks: dict[str, bool]) -> None:
        self._checks = checks
        self._modules = [ptx.PtxModule(text) for text in binaries.embedded_ptx(path)]
        self._registers = binaries.register_counts(path) if self._modules else {}
        for file in ptx_files:
            self._modules.append(module := ptx.PtxModule(file.read_text()))
            if (cubin := file.with_suffix(".cubin")).exists():
                for (kernel, _), count in binaries.register_counts(cubin).items():
                    self._registers[kernel, module.target] = count
        self._programs: dict[tuple[str, str], Program] = {}
        self._opted_in: dict[tuple[str, str], int] = {}
        self._message = ctypes.create_string_buffer(0)
        words, longs = POINTER(c_uint32), POINTER(c_uint64)
        self._callbacks = (
            self._callback(self._launch, c_char_p, words, words, c_size_t, POINTER(c_void_p)),
            self._callback(self._set_attribute, c_char_p, c_int, c_int),
            self._callback(_get_attribute, POINTER(c_int), c_int),
            self._callback(_fill, c_size_t, c_int, c_size_t),
            self._callback(
                _encode_tiled,
                *(c_void_p, c_int, c_uint32, c_void_p, longs, longs, words, words),
                *(c_int, c_int, c_int),
            ),
        )
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise NotEmulatedError(f"the emulator's CUDA runtime is not enough: {error}") from None
        library.emulator_connect(
            (c_void_p * len(self._callbacks))(*(ctypes.cast(f, c_void_p) for f in self._callbacks))
        )

    def _callback(self, function: Callable[..., None], *types: Any) -> Any:
        def guarded(*arguments: Any) -> int | None:
            try:
                if not _contexts:
                    raise EmulationError("there is no GPU outside `with emulator.gpu(...)`")
                function(_contexts[-1], *arguments)
            except Exception as error:  # it cannot unwind through the caller's frames
                if _contexts:
                    _contexts[-1].errors.append(error)
                self._message = ctypes.create_string_buffer(str(error).encode())
                return ctypes.addressof(self._message)
            return None

        return ctypes.CFUNCTYPE(c_void_p, *types)(guarded)

    def _program(self, name: str, target: targets.GpuModel) -> Program:
        if (name, target.arch) not in self._programs:
            offered = [module for module in self._modules if name in module.entries]
            usable = [module for module in offered if target.runs(module.target)]
            if not usable:
                found = ", ".join(module.target for module in offered) or "nothing"
                raise LaunchError(f"{name}: it has PTX for {found}, and none runs on {target.arch}")
            module = max(usable, key=lambda module: (len(module.target), module.target))
            registers = self._registers.get((name, target.arch))
            registers = registers or self._registers.get((name, module.target), 0)
            self._programs[name, target.arch] = Program(module.entries[name], registers)
        return self._programs[name, target.arch]

    def _launch(
        self, context: _Context, name: bytes, grid: Any, block: Any, shared: int, pointers: Any
    ) -> None:
        target = context.device.target
        program = self._program(name.decode(), target)
        default = targets.DEFAULT_SHARED_MEMORY - program.static_shared_bytes
        if shared > (allowed := self._opted_in.get((program.name, target.arch), default)):
            raise LaunchError(
                f"{program.name}: it asks for {shared} bytes of dynamic shared memory, and "
                f"cudaFuncAttributeMaxDynamicSharedMemorySize allows {allowed}"
            )
        context.device.launch(
            program,
            tuple(grid[:3]),
            tuple(block[:3]),
            shared,
            [ctypes.string_at(pointers[i], p.size) for i, p in enumerate(program.entry.parameters)],
            context.allocations(),
            **self._checks,
        )

    def _set_attribute(self, context: _Context, name: bytes, attribute: int, value: int) -> None:
        target = context.device.target
        program = self._program(name.decode(), target)
        if attribute == _MAX_DYNAMIC_SHARED_MEMORY:
            if value + program.static_shared_bytes > target.shared_memory:
                raise LaunchError(
                    f"{program.name}: it needs {value + program.static_shared_bytes} bytes of "
                    f"shared memory, and a block on {target.arch} can have {target.shared_memory}"
                )
            self._opted_in[program.name, target.arch] = value
        elif attribute not in _WITHOUT_EFFECT:
            raise NotEmulatedError(f"cudaFuncSetAttribute: attribute {attribute} is not emulated")


def _get_attribute(context: _Context, value: Any, attribute: int) -> None:
    target = context.device.target
    major, minor = divmod(target.capability, 10)
    known = {16: target.multiprocessors, 75: major, 76: minor, 97: target.shared_memory}
    if attribute not in known:
        raise NotEmulatedError(f"cudaDeviceGetAttribute: attribute {attribute} is not emulated")
    value[0] = known[attribute]


def _fill(context: _Context, address: int, byte: int, count: int) -> None:
    if count and not any(0 <= address - at <= size - count for at, size in context.allocations()):
        raise AccessError(f"cudaMemsetAsync: no allocation holds {count} bytes at {address:#x}")
    ctypes.memset(address, byte, count)


def _encode_tiled(
    context: _Context, result: int, data_type: int, rank: int, address: int | None, *rest: Any
) -> None:
    sizes, strides, box, element_strides, interleave, swizzle, fill = rest
    if context.device.target.capability < 90:
        raise LaunchError(f"tensor map: {context.device.target.arch} has no TMA")
    if result % 64:
        raise LaunchError("tensor map: the CUtensorMap itself must be aligned to 64 bytes")
    encoded = tensor_map.encode(
        data_type,
        address or 0,
        sizes[:rank],
        strides[: max(rank - 1, 0)],
        box[:rank],
        swizzle=swizzle,
        fill=fill,
        element_strides=element_strides[:rank],
        interleave=interleave,
    )
    ctypes.memmove(result, encoded, len(encoded))
