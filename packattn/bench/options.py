"""Argument types and defaults that the benchmarks share."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from typing import NamedTuple

import torch

from packattn.bench.models import MODELS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class CaseShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    tokens: int
    model: str | None = None  # that the shape was taken from


def shape(text: str) -> CaseShape:
    if not (match := re.fullmatch(r"(\d+)/(\d+)x(\d+)@(\d+)", text)):
        raise ArgumentTypeError(f"expected a shape such as 32/8x128@16384, got {text!r}")
    heads, kv_heads, head_dim, tokens = map(count, match.groups())
    return CaseShape(heads, kv_heads, head_dim, tokens)


def model(text: str) -> str:
    if (name := text.lower()) not in MODELS:
        raise ArgumentTypeError(
            f"expected one of {', '.join(MODELS)}; got {text!r}. --shapes takes any other shape"
        )
    return name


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


def default_dtype(device: torch.device) -> torch.dtype:
    """What a model would train in there."""
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16
