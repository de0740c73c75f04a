"""Tensors as the kernels need them: in place where 16-byte loads can read them, else copied."""

from __future__ import annotations

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backends.strides import vector_strides
from packattn.backends.triton.kernels.records import Strided

_MOST_ROWS = 128  # in any tile


def strided(x: Tensor, group: int) -> Strided:
    strides = _byte_strides(x.shape, x.stride(), x.itemsize, group)
    if strides is None or x.data_ptr() % 16:
        x = _copy(x)
        strides = _byte_strides(x.shape, x.stride(), x.itemsize, group)
        if strides is None:
            raise ValueError(f"a token of {x.shape[-2]} heads is too large for 32-bit offsets")
    return Strided(x, *strides)


def whole(x: Tensor) -> Tensor:
    """For a contiguous `[..., dim]`."""
    return _copy(x) if (x.data_ptr() | x.shape[-1] * x.itemsize) % 16 else x


def aligned(x: Tensor | None) -> Tensor | None:
    """Triton compiles for the alignment of each address, so this keeps that to one kernel."""
    return x.clone() if x is not None and x.data_ptr() % 16 else x


def trimmed(x: Tensor, dim: int) -> Tensor:
    """Without the columns that a copy added."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)


def _copy(x: Tensor) -> Tensor:
    """Contiguous, and padded with zeros to a multiple of 16 bytes a head."""
    if missing := -x.shape[-1] % (16 // x.itemsize):
        return F.pad(x, (0, missing)).contiguous()
    return x.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _byte_strides(
    shape: torch.Size, strides: tuple[int, ...], size: int, group: int
) -> tuple[int, int, int] | None:
    """From one row, token and head to the next. None if the kernels cannot follow them."""
    if (found := vector_strides(shape, strides, size)) is None:
        return None
    _, token, head = found
    in_reach = max(token * _MOST_ROWS, head * group) < 2**30  # offsets in a tile have 32 bits
    return found if in_reach else None
