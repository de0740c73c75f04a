"""Makes the recomputation of a checkpointed region run inside a context manager.

Checkpointing runs a region again during the backward, when no `TorchFunctionMode` is active, even
if `backward()` is called inside one. Left alone, the second run would attend across documents and
the gradients would be silently wrong. A region is one of these, and any other is an error:

    reentrant        an `autograd.Function`: torch's, or one such as DeepSpeed's
    non-reentrant    a pair of saved-tensor hooks, which hold the function to run again
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.autograd.function import BackwardCFunction

from packattn import torch_private

ContextFactory = Callable[[], AbstractContextManager[Any]]

_REMEDY = (
    "Enter packattn.packed inside it, or pass cu_seqlens to packattn.scaled_dot_product_attention"
)


@torch_private.disable_dynamo
def open_regions() -> list[object]:
    """Everything around the caller that might run it a second time."""
    torch_private.check_checkpointing()
    return [*torch_private.active_pack_hooks(), *torch_private.running_autograd_functions()]


def recompute_within(region: object, context: ContextFactory) -> None:
    """`region` is one of `open_regions()`."""
    if isinstance(region, BackwardCFunction):
        _around_backward(region, context)
    elif isinstance(region, type):
        raise RuntimeError(
            f"packattn.packed cannot follow attention into the backward of {region.__name__}, "
            f"whose forward takes no ctx. {_REMEDY}"
        )
    elif not (
        torch_private.is_save_on_cpu(region)
        or torch_private.wrap_recomputation(region, lambda function: _within(function, context))
    ):
        raise RuntimeError(
            f"packattn.packed cannot tell whether the saved-tensor hook {region!r} recomputes "
            f"attention. {_REMEDY}"
        )


def _within(function: Callable[..., object], context: ContextFactory) -> Callable[..., object]:
    def wrapper(*args: object, **kwargs: object) -> object:
        with context():
            return function(*args, **kwargs)

    return wrapper


def _around_backward(node: Any, context: ContextFactory) -> None:
    """If the backward raises, the context is not exited, but autograd restores the modes."""
    stack = ExitStack()

    def enter(gradients: object) -> None:
        stack.pop_all()  # drops a context that an earlier backward left open by raising
        stack.enter_context(context())

    node.register_prehook(enter)
    node.register_hook(lambda *gradients: stack.close())
