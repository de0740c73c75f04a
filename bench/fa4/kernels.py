"""Makes what CuTe DSL compiles launch on the emulator, with CPU tensors that pass for CUDA ones.

The DSL compiles host code too: it checks the arguments, encodes the tensor maps and picks the grid.
That code is exported as an object file, and linked against the emulator's CUDA runtime.
"""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import emulator
from bench.fa4 import package
from emulator import build

_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextmanager
def emulated(interface: ModuleType) -> Iterator[None]:
    """Within the block, the functions of `interface` take CPU tensors."""
    import tvm_ffi

    with ExitStack() as stack:
        for owner, name, replacement in (
            (interface.cute, "compile", partial(_compile, interface.cute.compile)),
            (tvm_ffi, "from_dlpack", partial(_as_cuda, tvm_ffi.from_dlpack)),
            (torch.Tensor, "is_cuda", True),
            *(
                (function, "compile_cache", _KernelCache(name))
                for name, function in vars(interface).items()
                if hasattr(function, "compile_cache")
            ),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


class _CompiledKernel(NamedTuple):
    """Stands for a result of `cute.compile`."""

    digest: str

    def file(self, suffix: str) -> Path:
        return package.directory() / "kernels" / self.digest / f"kernel.{suffix}"

    def __call__(self, *arguments: Any) -> None:
        import tvm_ffi

        _host_function(self)(*tree_map_only(torch.Tensor, tvm_ffi.from_dlpack, arguments))


class _KernelCache:
    """Stands for one of FlashAttention's caches of compiled kernels, and outlives the process."""

    def __init__(self, name: str) -> None:
        self._directory = package.directory() / "keys" / name

    def get(self, key: Hashable) -> _CompiledKernel | None:
        link = self._link(key)
        return _CompiledKernel(link.resolve().name) if link.exists() else None

    __getitem__ = get

    def __contains__(self, key: Hashable) -> bool:
        return self._link(key).exists()

    def __setitem__(self, key: Hashable, kernel: _CompiledKernel) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # another process has compiled it too
            self._link(key).symlink_to(kernel.file("o").parent)

    def _link(self, key: Hashable) -> Path:
        return self._directory / hashlib.sha256(pickle.dumps(key)).hexdigest()[:24]


def _compile(cute_compile: Callable[..., Any], *arguments: Any, options: str) -> _CompiledKernel:
    # That is the default, but the DSL warns about each kernel unless it is named.
    compiled = cute_compile(*arguments, options=f"{options} --divmod-semantics=legacy")
    with tempfile.TemporaryDirectory(dir=package.directory()) as temporary:
        files = Path(temporary, "files")
        files.mkdir()
        compiled.export_to_c(str(files / "kernel.o"), "run")
        (files / "kernel.ptx").write_text(compiled.__ptx__)
        (files / "kernel.cubin").write_bytes(compiled.__cubin__)
        kernel = _CompiledKernel(hashlib.sha256((files / "kernel.o").read_bytes()).hexdigest()[:24])
        if not (destination := kernel.file("o").parent).exists():
            destination.parent.mkdir(exist_ok=True)
            files.rename(destination)
    return kernel


@cache
def _host_function(kernel: _CompiledKernel) -> Any:
    import tvm_ffi

    objects = kernel.file("o"), *build.compile_directory(Path(__file__).parent)
    ptx = kernel.file("ptx").read_text()
    library = emulator.link(
        objects,
        "fa4.so",
        ptx_files=[kernel.file("ptx")],
        # Under a group that does not divide the tile, Q arrives by cp.async, with no proxy fence.
        copies_need_fence="FlashAttentionForward" not in ptx,
        # It has more threads than rows, and the spare ones store the next tiles' LSE again.
        allows_equal_stores="FlashAttentionBackwardPreprocess" in ptx,
    )
    return tvm_ffi.load_module(library)["run"]


def _as_cuda(from_dlpack: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
    tensor.data_ptr()  # lets kernels address it
    capsule = tensor.detach().__dlpack__()
    # A DLTensor starts with its data pointer and its type of device.
    device_type = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int.from_address(device_type).value = _DLPACK_CUDA
    return from_dlpack(capsule)
