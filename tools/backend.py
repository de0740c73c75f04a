"""setuptools' build backend, with the extra requirements of PACKATTN_BUILD_CUDA=1."""

import os
import runpy
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_cuda_tools()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *_cuda_tools()]


def _cuda_tools() -> list[str]:
    if os.environ.get("PACKATTN_BUILD_CUDA") != "1":
        return []
    tools = ["ninja", "pybind11>=2.12"]
    find_nvcc = runpy.run_path("packattn/backends/cuda/compiler.py")["find_nvcc"]
    if os.environ.get("CUDA_HOME") or find_nvcc():
        return tools
    # No torch is here to pin a version, and 13.0 asks the least of the driver.
    return [*tools, "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.*; sys_platform == 'linux'"]
