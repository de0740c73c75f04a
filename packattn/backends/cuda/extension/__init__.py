"""Finds the compiled module, and builds it into the user's cache when asked to.

The cache has a folder for each version of the sources and each Python ABI. In it is a module for
each compiler and set of archs, never changed once it is there, and a link to the one in use.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import zlib
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from packattn.backends.cuda import compiler, support
from packattn.backends.cuda.compiler import BuildError

__all__ = ["BuildError", "build", "load", "open_module", "why_missing"]

_IN_USE = "_C.so"
_HOW_TO_BUILD = (
    "`packattn tune` builds them, with the nvcc of the `cuda` extra or of a toolkit. "
    "So does `PACKATTN_BUILD_CUDA=1 pip install .` in packattn's source"
)


@cache
def load() -> ModuleType:
    """The module built from these sources: the cache's, or else the one installed with packattn."""
    support.forces_sm80()  # refuses a bad value even where nothing is built
    sources = compiler.sources_digest()
    path = _folder(sources) / _IN_USE
    if not os.path.exists(path):
        installed = PathFinder.find_spec("_C", [str(compiler.PACKAGE)])
        if installed is None or installed.origin is None:
            raise ModuleNotFoundError("packattn's CUDA kernels are not built")
        path = Path(installed.origin)
    module = open_module(path.resolve())
    if not module.SOURCE_DIGEST.startswith(sources):
        raise ImportError(f"{path} was built from other sources")
    return module


@cache
def why_missing() -> str | None:
    try:
        load()
    except ModuleNotFoundError:
        return f"its kernels are not built. {_HOW_TO_BUILD}"
    except ImportError as error:
        return f"its kernels cannot be loaded ({error}). {_HOW_TO_BUILD}"
    return None


@cache
def open_module(path: Path) -> ModuleType:
    # pybind11 remembers modules by name, and a process can meet more than one build.
    name = f"packattn._build_{zlib.crc32(bytes(path)):x}._C"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if support.forces_sm80():  # other kernels run, so no tuning result may carry over
        vars(module)["SOURCE_DIGEST"] += "-sm80"
    return module


def build(arch: str | None = None) -> Path:
    """The module with machine code for `arch`, such as "sm_90", or for the default archs.

    It compiles only if `load` finds no such module, and processes that ask at once compile once.
    The archs of the module in use are kept, so that different GPUs can share a cache.
    """
    needed = None if arch is None else _machine_code_for(arch)
    if path := _up_to_date(needed):
        return path
    nvcc = compiler.require_nvcc()
    archs, folder = compiler.choose_archs(nvcc, needed), _folder(compiler.sources_digest())
    try:
        with compiler.locked(folder):
            if (module := _reload()) and _was_built_by(nvcc, module):
                archs |= support.built_archs(module)
            path = folder / "-sm".join([f"nvcc{nvcc.version}", *map(str, sorted(archs))]) / _IN_USE
            with TemporaryDirectory(dir=folder) as scratch:
                if not _opens(path):
                    _compile(nvcc, archs, Path(scratch), path)
                (link := Path(scratch, "link")).symlink_to(path.relative_to(folder))
                link.replace(folder / _IN_USE)
    except OSError as error:
        raise BuildError(f"cannot build in {folder}: {error}. XDG_CACHE_HOME moves it") from None
    if _reload() is None:
        raise BuildError(f"the build ended, but {why_missing()}. CXX chooses the host compiler")
    return path.resolve()


def _machine_code_for(arch: str) -> set[int]:
    found = re.fullmatch(r"sm_(\d{2,3})", arch)
    if not found or int(found[1]) < 80:
        raise BuildError(f"the CUDA kernels are for sm_80, sm_90 and the like, and not {arch!r}")
    capability = int(found[1])
    return set() if capability == 90 and support.forces_sm80() else {capability // 10 * 10}


def _up_to_date(needed: set[int] | None) -> Path | None:
    """The module in use, if it has the archs. A cached one is stale once nvcc has changed."""
    if (module := _reload()) is None:
        return None
    path = Path(str(module.__file__))
    is_installed = path.name != _IN_USE  # setuptools puts the ABI in its name
    if is_installed or compiler.find_nvcc() is None:
        named = compiler.named_archs()
        wanted = named | needed if needed is not None else named or set(compiler.DEFAULT_ARCHS)
    elif _was_built_by(nvcc := compiler.require_nvcc(), module):
        wanted = compiler.choose_archs(nvcc, needed)
    else:
        return None
    return path if wanted <= support.built_archs(module) else None


def _compile(nvcc: compiler.Nvcc, archs: set[int], scratch: Path, path: Path) -> None:
    print(f"Building packattn's CUDA kernels with {nvcc.path}", file=sys.stderr, flush=True)
    keeps_objects = compiler.IN_CHECKOUT and os.access(compiler.SOURCES.parent, os.W_OK)
    objects = compiler.compile_objects(nvcc, archs, None if keeps_objects else scratch)
    compiler.link(nvcc, objects, scratch / path.name)
    path.parent.mkdir(exist_ok=True)
    (scratch / path.name).replace(path)


def _was_built_by(nvcc: compiler.Nvcc, module: ModuleType) -> bool:
    return bool(module.SOURCE_DIGEST.removesuffix("-sm80") == compiler.kernels_digest(nvcc))


def _opens(path: Path) -> bool:
    try:
        open_module(path.resolve())
    except ImportError:
        return False
    return True


def _reload() -> ModuleType | None:
    load.cache_clear()
    why_missing.cache_clear()
    return None if why_missing() else load()


def _folder(sources: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "packattn", "cuda", f"{sources}-{compiler.ABI}").absolute()
