"""Runs `backend="cuda"` on the emulator, from the object files that `setup.py` would ship.

    with emulator.gpu("sm_80"), extension.installed():
        packattn.attention(q, k, v, cu_seqlens, backend="cuda")

Only the CUDA runtime that they are linked with differs. `python -m emulator.extension` builds them
ahead of time.
"""

from __future__ import annotations

import importlib.util
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

from emulator import runtime
from packattn.backends.cuda import extension

BUILD_SCRIPT = Path(__file__).resolve().parents[1] / "csrc" / "build.py"


@contextmanager
def installed() -> Iterator[ModuleType]:
    """Within the block, the emulated module stands where `packattn._C` would."""
    module = _module()
    with mock.patch.multiple(extension, load=lambda: module, why_missing=lambda: None):
        yield module


@cache
def objects() -> list[Path]:
    """The extension's object files, brought up to date."""
    made: list[Path] = runpy.run_path(str(BUILD_SCRIPT))["compile_objects"]()
    return made


@cache
def _module() -> ModuleType:
    # pybind11 remembers modules by name, and the real one may be loaded too.
    spec = importlib.util.spec_from_file_location("emulator._C", runtime.link(objects(), "_C.so"))
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    print(_module().__file__)
