"""Reads PTX and register counts out of compiled files, with the cuobjdump that Triton ships."""

from __future__ import annotations

import re
from pathlib import Path

import triton

from emulator import build


def embedded_ptx(path: Path) -> list[str]:
    """The PTX files in an object file that nvcc made."""
    if b".nv_fatbin" not in path.read_bytes():
        return []
    sections = _dump("-ptx", path).split("\nFatbin ")
    return [
        text[text.index("\n.version") + 1 :] for text in sections if text.startswith("ptx code")
    ]


def register_counts(path: Path) -> dict[tuple[str, str], int]:
    """By kernel and architecture. The architecture of a lone cubin is ""."""
    counts, arch = {}, ""
    pattern = r"arch = (sm_\d+)|Function ([\w$]+):\s+REG:(\d+)"
    for new_arch, kernel, count in re.findall(pattern, _dump("-res-usage", path)):
        arch = new_arch or arch
        if kernel:
            counts[kernel, arch] = int(count)
    return counts


def demangled(name: str) -> str:
    """With its template arguments, and without its parameters. Of CuTe DSL's, just the class."""
    if dsl := re.match(r"kernel_cutlass_[a-z\d_]*(\w+?)_object_at_", name):
        return dsl[1]
    return build.run(["c++filt", "-p", name]).strip() if name.startswith("_Z") else name


def _dump(flag: str, path: Path) -> str:
    return build.run([triton.knobs.nvidia.cuobjdump.path, flag, str(path)])
