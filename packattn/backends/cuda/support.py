"""Which of a module's kernels a GPU gets, and whether the driver can run them.

These are on the path of every call, so each is cached.
"""

from __future__ import annotations

import os
import warnings
from functools import cache
from types import ModuleType

from packattn.backends.cuda.compiler import GET_NVCC, HOPPER_CUDA, HOPPER_NEEDS


@cache
def forces_sm80() -> bool:
    choice = os.environ.get("PACKATTN_CUDA_KERNELS") or "auto"
    if choice not in ("auto", "sm80"):
        raise ValueError(f"PACKATTN_CUDA_KERNELS must be auto or sm80, got {choice!r}")
    return choice == "sm80"


def built_archs(module: ModuleType) -> set[int]:
    return set(map(int, module.ARCHS.split()))


@cache
def kernel_capability(module: ModuleType, arch: str) -> int:
    """90 for the kernels in csrc/sm90, and 80 for those in csrc/sm80."""
    if arch != "sm_90" or forces_sm80():
        return 80
    if module.CUDA_VERSION >= HOPPER_CUDA:
        return 90
    warnings.warn(
        f"packattn is running its slower sm_80 kernels on sm_90: {HOPPER_NEEDS}, and they were "
        f"built with {_release(module.CUDA_VERSION)}. {GET_NVCC}, then run `packattn tune`",
        RuntimeWarning,
        stacklevel=2,
    )
    return 80


@cache
def why_unsupported(module: ModuleType, arch: str) -> str | None:
    """Machine code needs a driver of nvcc's major version. PTX needs one as new as nvcc."""
    capability, built = int(arch.removeprefix("sm_")), module.CUDA_VERSION
    has_code = any(capability // 10 * 10 <= code <= capability for code in built_archs(module))
    if capability == 90 and kernel_capability(module, arch) != 90:
        has_code = False
    needed, driver = built // 1000 * 1000 if has_code else built, module.driver_version()
    if driver >= needed:
        return None
    form = "" if has_code else f", as PTX on {arch},"
    return (
        f"its kernels{form} need a driver for CUDA {_release(needed)}, and this one is for "
        f"{_release(driver)}. Upgrade the driver, or point CUDA_HOME at a toolkit that is no newer "
        "than it and run `packattn tune`"
    )


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
