"""Finds the compiled module, which an install has only if it was asked for."""

from __future__ import annotations

import importlib
from functools import cache
from types import ModuleType

_HOW_TO_BUILD = "With nvcc at hand, run `PACKATTN_BUILD_CUDA=1 pip install .` in packattn's source"


@cache
def load() -> ModuleType:
    return importlib.import_module("packattn._C")


@cache
def why_missing() -> str | None:
    try:
        load()
    except ModuleNotFoundError:
        return f"its kernels are not built. {_HOW_TO_BUILD}"
    except ImportError as error:
        return f"its kernels cannot be loaded ({error}). {_HOW_TO_BUILD}"
    return None
