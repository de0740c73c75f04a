"""Parsing and checking of offsets, on the host or, with no sync, on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from packattn.torch_private import assert_async

MAX_TOKENS = 2**31 - 1


def as_integer_tensor(values: Any, name: str, allow_bool: bool = False) -> Tensor:
    """`values` may be a tensor, an array, or nested iterables of integers."""
    if isinstance(values, Tensor):
        tensor = values
    elif isinstance(values, (str, bytes, dict, set)) or not isinstance(values, Iterable):
        raise TypeError(
            f"{name} must be a tensor or a list of integers, got {type(values).__name__}"
        )
    else:
        entries = values.tolist() if hasattr(values, "tolist") else list(values)
        for index, entry in enumerate(entries):
            if isinstance(entry, (float, str)) or entry is None:
                raise ValueError(f"{name} must hold integers, but {name}[{index}] is {entry!r}")
        try:
            tensor = torch.tensor(entries, dtype=None if entries else torch.int64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a regular array of integers: {error}") from None
    if tensor.is_floating_point() or tensor.is_complex():
        raise ValueError(f"{name} must hold integers, got {tensor.dtype}")
    if tensor.dtype == torch.bool and not allow_bool:
        raise ValueError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor


def as_offsets_tensor(values: Any, name: str) -> Tensor:
    offsets = as_integer_tensor(values, name)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, got {offsets.dtype}")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{name} must be [documents + 1] and start at 0, got shape {list(offsets.shape)}"
        )
    return offsets


def require(holds: Tensor, rule: str, detail: Callable[[int], str] | None = None) -> None:
    """Raise `ValueError` about the first false entry. On a GPU or in a graph, assert there."""
    if holds.device.type == "cuda" or torch.compiler.is_compiling():
        assert_async(holds.all(), f"packattn: {rule}")
    elif holds.device.type != "meta" and not holds.all():
        first = int(holds.logical_not().nonzero()[0])
        raise ValueError(rule if detail is None else f"{rule}, but {detail(first)}")


def check_offsets(
    offsets: Tensor, seqused: Tensor | None, tokens: int, row_length: int, name: str
) -> None:
    """Offsets rise from 0 to at most `tokens`, and no document crosses the end of a row."""

    def entry(index: int) -> str:
        return f"{name}[{index}] is {int(offsets[index])}"

    starts, stops = offsets[:-1], offsets[1:]
    require(offsets[:1] == 0, f"{name} must start at 0", entry)
    require(
        starts <= stops, f"{name} must not decrease", lambda i: f"{entry(i + 1)} after {starts[i]}"
    )
    require(offsets <= tokens, f"{name} must not pass the number of tokens, {tokens}", entry)
    if 0 < row_length < tokens:
        lengths = stops - starts if seqused is None else seqused
        require(
            starts % row_length + lengths <= row_length,
            f"a document must not cross the end of a row of {row_length} tokens",
            lambda i: f"{entry(i)} and {entry(i + 1)}",
        )
