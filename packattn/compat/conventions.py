"""Where the conventions of flash-attn and torch's `varlen_attn` differ from packattn's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from packattn.layout import Boundaries


def window_of(window_size: Sequence[int] | None) -> list[int] | None:
    """Any negative side is unbounded."""
    return None if window_size is None else [max(side, -1) for side in window_size]


def key_boundaries(queries: Boundaries, keys: Boundaries | None) -> Boundaries | None:
    """One object for both means self-attention, which has the faster kernels."""
    return None if keys is queries else keys


def lse_of(lse: Tensor) -> Tensor:
    """A query that sees no key has an LSE of plus infinity there."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def refuse_inference_only(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is for inference, which packattn does not serve; pass None")
