"""Tells losses that were shifted along the row, which are wrong for shared prefixes.

`token_losses` without a layout cannot know of the prefixes, and `pool` sees only numbers. So the
one marks its result, and the other looks for the mark. It survives views and, through the autograd
graph, a negation, a cast or a mask. Any other op may be the caller's own correction.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packattn.layout import Layout
from packattn.offsets import require
from packattn.torch_private import is_functorch_active, version_of

_MARK = "packattn_shifted_along_the_row"
_KEEP_THE_MARK = ("Neg", "Mul", "Div", "ToCopy", "View", "Select", "Squeeze", "MaskedFill")


def mark(losses: Tensor) -> Tensor:
    if _is_eager():
        setattr(losses.untyped_storage(), _MARK, version_of(losses))
        node: Any = losses.grad_fn
        if node is not None:
            node.metadata[_MARK] = True
    return losses


def check(values: Tensor, layout: Layout) -> None:
    """Raises if `values`, `[tokens]`, scored a response from its sibling's last token."""
    if not _is_eager():
        return
    is_unchanged = getattr(values.untyped_storage(), _MARK, None) == version_of(values)
    if is_unchanged or _comes_from_a_mark(values.grad_fn):
        sources, targets = layout.target_indices()
        require(
            values[targets[sources != targets - 1]] == 0,
            "these losses score a response's first token from its sibling's last, not from the "
            "shared prefix's. Give token_losses layout=layout",
        )


def _comes_from_a_mark(node: Any) -> bool:
    if node is None:
        return False
    earlier = node.next_functions if node.name().startswith(_KEEP_THE_MARK) else ()
    return _MARK in node.metadata or any(_comes_from_a_mark(each) for each, _ in earlier)


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or is_functorch_active())
