"""The tools that some machines lack. The demo, the tests and the Makefile skip what needs one.

`python -m tools.prerequisites TOOL...` prints why the first missing one is missing.
"""

import importlib.util
import os
import shlex
import shutil
import sys

from packattn.backends.cuda.compiler import GET_NVCC, find_nvcc

# What it takes to run each backend on the emulator.
TO_EMULATE = {"triton": ("triton", "g++"), "cuda": ("triton", "g++", "nvcc")}


def why_missing(*tools: str) -> str | None:
    return next(filter(None, (_CHECKS[tool]() for tool in tools)), None)


def _triton() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed, and its wheels are for Linux only"
    return None


def _host_compiler() -> str | None:
    name = shlex.split(os.environ.get("CXX") or "g++")[0]
    return None if shutil.which(name) else f"{name} is not installed"


def _nvcc() -> str | None:
    if sys.platform != "linux":
        return "the CUDA kernels build only on Linux"
    return None if find_nvcc() else f"nvcc was not found. {GET_NVCC}"


_CHECKS = {"triton": _triton, "g++": _host_compiler, "nvcc": _nvcc}

if __name__ == "__main__":
    print(why_missing(*sys.argv[1:]) or "", end="")
