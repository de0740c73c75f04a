"""Tensors as the kernels need them: in place where 16-byte loads can read them, else copied."""

from __future__ import annotations

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backends.strides import vector_strides
from packattn.backends.triton.kernels.records import ByteStrides

_MAX_TILE_ROWS = 128

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def byte_strides(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    element_size: int,
    group: int,
    *,
    spans_rows: bool = False,
) -> ByteStrides | None:
    """None if the kernels cannot read such a tensor in place.

    With `spans_rows`, as for a tree, they step from one row of the batch to the next as by a token.
    """
    if (found := vector_strides(shape, strides, element_size)) is None:
        return None
    row, token, head = found
    if spans_rows and len(shape) == 4 and shape[0] > 1:
        token = row if shape[1] == 1 else token
        if row != shape[1] * token:
            return None
    fits = max(token * _MAX_TILE_ROWS, head * group) < 2**30  # offsets in a tile have 32 bits
    return ByteStrides(row, token, head) if fits else None


def readable(x: Tensor, group: int, spans_rows: bool = False) -> Tensor:
    """`x`, or a contiguous copy with its head dim padded by zeros to a multiple of 16 bytes."""
    in_place = byte_strides(x.shape, x.stride(), x.itemsize, group, spans_rows=spans_rows)
    if in_place and x.data_ptr() % 16 == 0:
        return x
    if missing := -x.shape[-1] % (16 // x.itemsize):
        x = F.pad(x, (0, missing)).contiguous()
    else:
        x = x.clone(memory_format=torch.contiguous_format)
    if byte_strides(x.shape, x.stride(), x.itemsize, group) is None:
        raise ValueError(f"a token of {x.shape[-2]} heads is too large for 32-bit offsets")
    return x


def aligned(x: _MaybeTensor) -> _MaybeTensor:
    """`x` at a multiple of 16 bytes. Triton would compile another kernel for any other address."""
    return x.clone() if x is not None and x.data_ptr() % 16 else x


def unpadded(x: Tensor, head_dim: int) -> Tensor:
    """`x` without the columns that padded its head dim."""
    if x.shape[-1] == head_dim:
        return x
    return x[..., :head_dim].clone(memory_format=torch.contiguous_format)
