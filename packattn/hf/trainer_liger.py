"""Gives each target a weight in Liger's fused loss, which by itself weighs them all alike."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FUNCTIONAL = "liger_kernel.transformers.functional"


def asks_for_fused_loss(args: Any) -> bool:
    config = args.liger_kernel_config or {}
    return bool(args.use_liger_kernel and config.get("fused_linear_cross_entropy", True))


def takes_weights(device: torch.device) -> bool:
    """A version that scales every token's gradient by the first one's weight gives zeros here."""
    fused = importlib.import_module(_FUNCTIONAL).liger_fused_linear_cross_entropy
    hidden = torch.ones(2, 16, device=device, requires_grad=True)
    targets = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.enable_grad():
        losses = fused(hidden, torch.eye(16, device=device), targets, reduction="none")
        if losses.shape != targets.shape:
            return False
        (gradient,) = torch.autograd.grad(losses[1], hidden)
    return bool(gradient[1].any() and not gradient[0].any())


@contextlib.contextmanager
def weighted(weights: Tensor) -> Iterator[None]:
    """In the block, the fused loss sums `weights` times the losses. They line up with `labels`.

    Liger's models take no weights, and ask for a sum or a mean. So its function is replaced.
    """
    functional: Any = importlib.import_module(_FUNCTIONAL)
    fused, calls = functional.liger_fused_linear_cross_entropy, 0

    @functools.wraps(fused)  # Liger passes on the keywords that the signature names
    def weighted_sum(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        losses = fused(*args, **kwargs | {"reduction": "none"})
        return (losses * weights.roll(-1, -1).flatten().to(losses)).sum()

    functional.liger_fused_linear_cross_entropy = weighted_sum
    try:
        yield
    finally:
        functional.liger_fused_linear_cross_entropy = fused
    if calls != 1:
        raise refuse_weights()


def refuse_weights() -> ValueError:
    return ValueError(
        "use_liger_kernel with average='document' needs a weight for each token, which this fused "
        "loss cannot take. Upgrade liger-kernel, or average by token, or train with full logits: "
        "liger_kernel_config={'fused_linear_cross_entropy': False}"
    )
