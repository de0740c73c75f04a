"""Gets flash-attn's source distribution, and compiles its kernels for the emulator.

None of its code is in this repository. The download and the build go to the emulator's cache.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import emulator
from emulator import build
from packattn.backends.cuda.compiler import require_nvcc

VERSION = "2.8.3"
_SHA256 = "1e71dd64a9e0280e0447b8a0c2541bad4bf6ac65bdeaa2f90e51a9e57de0370d"
_HERE = Path(__file__).parent
_INCLUDES = "csrc/flash_attn/src", "csrc/cutlass/include"
_TORCH_HEADERS = (
    "ATen/cuda/CUDAGeneratorImpl.h",
    "ATen/cuda/detail/UnpackRaw.cuh",
    "c10/cuda/CUDAException.h",
)
# FlashAttention's own build flags, and its switches that leave out options the counts do not use.
_FLAGS = (
    "-O3",
    "-std=c++17",
    "--use_fast_math",
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
    *(
        f"-DFLASHATTENTION_DISABLE_{x}"
        for x in ("DROPOUT", "ALIBI", "UNEVEN_K", "SOFTCAP", "LOCAL")
    ),
)


def library(head_dim: int) -> Path:
    root = _unpacked()
    command = [
        *require_nvcc().command,
        *("-c", str(_HERE / "bridge.cu"), *_FLAGS, f"-DHEAD_DIM={head_dim}"),
        *("-gencode=arch=compute_80,code=compute_80", "-Xcompiler=-fPIC", "-w"),
        *(f"-I{path}" for path in (_HERE, root / "torch", *(root / name for name in _INCLUDES))),
    ]
    inputs = _HERE / "bridge.cu", _HERE / "torch_shim.h"
    return emulator.link([build.made("fa2.o", command, inputs)], "fa2.so")


def _unpacked() -> Path:
    root = build.cache_directory() / f"flash_attn-{VERSION}"
    if (root / "done").exists():
        return root
    with tarfile.open(_download(root.parent)) as archive:
        wanted = tuple(f"{root.name}/{name}/" for name in _INCLUDES)
        members = [member for member in archive if member.name.startswith(wanted)]
        archive.extractall(root.parent, members, filter="data")
    for name in _TORCH_HEADERS:
        (root / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "torch" / name).write_text('#include "torch_shim.h"\n')
    (root / "done").touch()
    return root


def _download(directory: Path) -> Path:
    archive = directory / f"flash_attn-{VERSION}.tar.gz"
    if not archive.exists():
        pip = sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation"
        subprocess.run(
            [*pip, "--no-binary=:all:", f"--dest={directory}", f"flash-attn=={VERSION}"],
            env=os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"},
            check=True,
        )
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
        raise ValueError(f"{archive} is not the published flash-attn {VERSION}; delete it")
    return archive
