"""Installs FlashAttention 4 and its compiler into the emulator's cache, and imports them.

None of their code is in this repository, and the environment is left as it is.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from emulator import build
from emulator.targets import TARGETS

VERSION = "4.0.0b43"
ARCH = "sm_90"
# All that it imports but torch, which pip would otherwise install a second time.
_REQUIREMENTS = (
    f"flash-attn-4=={VERSION}",
    *(f"nvidia-cutlass-dsl{x}==4.9.0" for x in ("", "-libs-base", "-libs-core", "-libs-cu12")),
    "apache-tvm-ffi==0.1.16",
    "backports.strenum==1.3.1; python_version < '3.11'",
    "cuda-bindings==13.5.1",
    "cuda-pathfinder==1.10.2",
    "einops==0.8.2",
    "quack-kernels==0.6.5",
)


def directory() -> Path:
    """Of these versions, for this Python. What they compile goes there too."""
    digest = hashlib.sha256(repr((_REQUIREMENTS, sys.implementation.cache_tag)).encode())
    return build.cache_directory() / f"flash_attn_4-{VERSION}-{digest.hexdigest()[:8]}"


@cache
def interface() -> ModuleType:
    """`flash_attn.cute.interface`, set to compile for an H100. It stays in this process."""
    if taken := sorted({"flash_attn", "cutlass", "tvm_ffi"} & sys.modules.keys()):
        raise RuntimeError(
            f"FlashAttention 4 needs a process that has not imported {' or '.join(taken)}"
        )
    site = _installed()
    sys.path[:0] = str(site), str(site / "nvidia_cutlass_dsl" / "dsl_packages")
    os.environ.update(
        FLASH_ATTENTION_ARCH=ARCH,
        FLASH_ATTENTION_NUM_SMS=str(TARGETS[ARCH].multiprocessors),
        CUTE_DSL_ARCH=f"{ARCH}a",
        CUTE_DSL_KEEP="ptx,cubin",
        CUTE_DSL_DUMP_DIR=str(directory()),
        TVM_FFI_DISABLE_TORCH_C_DLPACK="1",  # an extension that it would compile on import
    )
    return importlib.import_module("flash_attn.cute.interface")


def _installed() -> Path:
    site = directory() / "site"
    site.parent.mkdir(parents=True, exist_ok=True)
    with site.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not site.exists():
            unfinished = site.with_name("unfinished")
            pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"
            build.run([*pip, f"--target={unfinished}", *_REQUIREMENTS])
            # A regular package, or an installed FlashAttention 2 would win over this one.
            (unfinished / "flash_attn" / "__init__.py").touch()
            unfinished.rename(site)
    return site
