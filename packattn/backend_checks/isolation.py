"""NaN or infinity in other documents or in padding changes no bit, and padding stays zero."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from packattn.backend_checks.config import BackendConfig, Mismatch, Results
from packattn.layout import Layout, segments_of


def check(config: BackendConfig, layout: Layout, tokens: int, **options: Any) -> None:
    layout = layout.to(config.device)
    segment, _, real = segments_of(layout).locate_tokens(tokens)
    document = (layout.lengths > 0).cumsum(0)[segment.clamp(max=len(layout.lengths) - 1)]
    inputs = config.inputs(tokens)
    clean = config.run(inputs, layout, **options)
    for parity, poison in (0, torch.nan), (1, torch.inf):
        kept = real & (document % 2 == parity)
        poisoned = inputs.map(partial(torch.masked_fill, mask=~kept[:, None, None], value=poison))
        results = config.run(poisoned, layout, **options)
        require_same_bits(
            rows(results, kept), rows(clean, kept), f"with {poison} in its neighbours"
        )
        for name, padding in rows(results, ~real).items():
            if (padding != (-torch.inf if name == "lse" else 0)).any():
                raise Mismatch(f"{name} is not blank in padding, with {poison} in the inputs there")


def rows(results: Results, tokens: Tensor | slice) -> Results:
    """The part of each result that belongs to `tokens`."""
    return {
        name: x[:, tokens] if name == "lse" else x[tokens]
        for name, x in results.items()
        if name != "dsinks"
    }


def require_same_bits(found: Results, expected: Results, circumstance: str) -> None:
    for name, x in found.items():
        if x.isnan().any() or not torch.equal(_bytes(x), _bytes(expected[name])):
            raise Mismatch(f"a document's {name} changes {circumstance}")


def _bytes(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
