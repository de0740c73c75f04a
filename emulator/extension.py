"""Runs `backend="cuda"` on the emulator, from the object files of the real extension.

    with emulator.gpu("sm_80"), extension.installed():
        packattn.attention(q, k, v, cu_seqlens, backend="cuda")

Only the CUDA runtime that they are linked with differs. `python -m emulator.extension` builds them
ahead of time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

from emulator import runtime
from packattn.backends.cuda import compiler, extension

ARCHS = 80, 90  # unless PACKATTN_CUDA_ARCHS names others. The emulator has no use for sm_120


@contextmanager
def installed() -> Iterator[ModuleType]:
    """Within the block, the `cuda` backend loads the emulated module in place of the real one."""
    module = _module()
    with mock.patch.multiple(
        extension,
        load=lambda: module,
        why_missing=lambda: None,
        build=lambda arch=None: Path(str(module.__file__)),
    ):
        yield module


@cache
def objects() -> list[Path]:
    """The extension's object files, brought up to date."""
    nvcc = compiler.require_nvcc()
    default = ARCHS if nvcc.builds_hopper else ARCHS[:1]
    archs = compiler.choose_archs(nvcc, () if compiler.named_archs() else default)
    return compiler.compile_objects(nvcc, archs)


@cache
def _module() -> ModuleType:
    return extension.open_module(runtime.link(objects(), "_C.so"))


if __name__ == "__main__":
    print(_module().__file__)
