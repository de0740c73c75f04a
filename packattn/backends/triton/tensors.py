"""Tensors as the kernels need them: in place where 16-byte loads can read them, else copied."""

from __future__ import annotations

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backends.strides import vector_strides
from packattn.backends.triton.kernels.records import StridedInput

_MAX_TILE_ROWS = 128
_ByteStrides = tuple[int, int, int]  # of a batch row, a token and a head


class InputBinder:
    """Makes kernel arguments of inputs that all have one shape and dtype.

    A model's layers also share their strides, so a match with the last input's saves a lookup.
    """

    def __init__(self, group: int) -> None:
        self._group = group
        self._last: tuple[tuple[int, ...], _ByteStrides | None] = (), None

    def bind(self, x: Tensor) -> StridedInput:
        known, byte_strides = self._last
        if (strides := x.stride()) != known:
            byte_strides = _byte_strides(x.shape, strides, x.itemsize, self._group)
            self._last = strides, byte_strides
        if byte_strides is None or x.data_ptr() % 16:
            x = _copy(x)
            byte_strides = _byte_strides(x.shape, x.stride(), x.itemsize, self._group)
            if byte_strides is None:
                raise ValueError(f"a token of {x.shape[-2]} heads is too large for 32-bit offsets")
        row, token, head = byte_strides
        return StridedInput(x, row, token, head)


def padded(x: Tensor) -> Tensor:
    """A contiguous `x`, copied if its address or its head dim is not a multiple of 16 bytes."""
    return _copy(x) if (x.data_ptr() | x.shape[-1] * x.itemsize) % 16 else x


def aligned(x: Tensor | None) -> Tensor | None:
    """`x` at a multiple of 16 bytes. Triton would compile another kernel for any other address."""
    return x.clone() if x is not None and x.data_ptr() % 16 else x


def unpadded(x: Tensor, head_dim: int) -> Tensor:
    """`x` without the columns that padded its head dim."""
    if x.shape[-1] == head_dim:
        return x
    return x[..., :head_dim].clone(memory_format=torch.contiguous_format)


def _copy(x: Tensor) -> Tensor:
    """Contiguous, with the head dim padded by zeros to a multiple of 16 bytes."""
    if missing := -x.shape[-1] % (16 // x.itemsize):
        return F.pad(x, (0, missing)).contiguous()
    return x.clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=256)
def _byte_strides(
    shape: torch.Size, strides: tuple[int, ...], element_size: int, group: int
) -> _ByteStrides | None:
    """None if the kernels cannot read such a tensor in place."""
    if (found := vector_strides(shape, strides, element_size)) is None:
        return None
    _, token, head = found
    fits = max(token * _MAX_TILE_ROWS, head * group) < 2**30  # offsets in a tile have 32 bits
    return found if fits else None
