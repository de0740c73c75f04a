"""Finds the compiled module, which an install has only if it was asked for."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from types import ModuleType

NAME = "packattn._C"

_HOW_TO_BUILD = "With nvcc at hand, run `PACKATTN_BUILD_CUDA=1 pip install .` in packattn's source"


def why_missing() -> str | None:
    return None if NAME in sys.modules else _why_not_importable()


def load() -> ModuleType:
    return sys.modules.get(NAME) or importlib.import_module(NAME)


@cache
def _why_not_importable() -> str | None:
    try:
        load()
    except ModuleNotFoundError:
        return f"its kernels are not built. {_HOW_TO_BUILD}"
    except ImportError as error:
        return f"its kernels cannot be loaded ({error}). {_HOW_TO_BUILD}"
    return None
