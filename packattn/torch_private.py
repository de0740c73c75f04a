"""Every private name of torch that packattn relies on. One that has gone fails the import."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def lookup(path: str) -> Any:
    """`torch.<path>`, or an error that names it."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        raise ImportError(
            f"packattn relies on torch.{path}, which torch {torch.__version__} does not have. "
            "Upgrade packattn, or use an earlier torch"
        ) from None


assert_async: Callable[[Tensor, str], None] = lookup("_assert_async")
count_dispatch_modes: Callable[[], int] = lookup("_C._len_torch_dispatch_stack")
is_functorch_active: Callable[[], bool] = lookup("_C._are_functorch_transforms_active")

# The kernels behind SDPA on a CPU. Unlike SDPA itself, they return and take the LSE.
cpu_flash_forward: Callable[..., tuple[Tensor, Tensor]] = lookup(
    "_scaled_dot_product_flash_attention_for_cpu"
)
cpu_flash_backward: Callable[..., tuple[Tensor, Tensor, Tensor]] = lookup(
    "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)

if torch.backends.cuda.is_built():
    current_raw_stream: Callable[[int], int] = lookup("_C._cuda_getCurrentRawStream")
