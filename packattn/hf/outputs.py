"""Reads and changes a model's output, which may be a mapping, a tuple or one tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def entries(output: Any) -> dict[Any, Any]:
    """By name or by index."""
    if isinstance(output, Mapping):
        return dict(output)
    return dict(enumerate(output if isinstance(output, (tuple, list)) else [output]))


def tensors(output: Any) -> dict[Any, Tensor]:
    """The entries that are floating-point tensors."""
    found = entries(output).items()
    return {key: x for key, x in found if isinstance(x, Tensor) and x.is_floating_point()}


def replace(output: Any, changes: Mapping[Any, Any]) -> Any:
    if not changes:
        return output
    if isinstance(output, tuple):
        values = (entries(output) | dict(changes)).values()
        return getattr(output, "_make", tuple)(values)  # a named tuple keeps its class
    if isinstance(output, Tensor):
        return changes[0]
    for key, value in changes.items():
        output[key] = value
    return output
