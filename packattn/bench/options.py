"""Argument types that the benchmarks share."""

from __future__ import annotations

import math
import os
import re
from argparse import ArgumentTypeError
from typing import NamedTuple

import torch

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    tokens: int


def shape(text: str) -> Shape:
    if not (match := re.fullmatch(r"(\d+)/(\d+)x(\d+)@(\d+)", text)):
        raise ArgumentTypeError(f"expected a shape such as 32/8x128@16384, got {text!r}")
    return Shape(*map(count, match.groups()))


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"expected a whole number from 1 to 2^31 - 1, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"expected a number of seconds, 0 or more, got {text!r}")
    return float(text)


def time_limit(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return float(text)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str | None) -> torch.device:
    """The named device, or else a CUDA or ROCm GPU if there is one, or else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    if kind == "cuda" and (index.isdecimal() or not colon):
        if int(index or 0) >= torch.cuda.device_count():
            raise ValueError(f"--device is {name}, and torch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(int(index or 0))  # some peers launch on the current device
        return torch.device("cuda", int(index or 0))
    raise ValueError(f"--device must be cpu, cuda, cuda:N or an available mps; got {name!r}")


def default_dtype(device: torch.device) -> torch.dtype:
    """What a model would train in there."""
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16
