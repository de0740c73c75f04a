"""Carries a context into the recomputation of a checkpointed region.

Checkpointing runs a region again during the backward, when no `TorchFunctionMode` is active, even
if `backward()` is called inside one. Left alone, the second run would attend across documents and
the gradients would be silently wrong. torch has no public way to ask which regions are open, so
this module reads its internals, and raises wherever it does not recognise them.

    reentrant        an `autograd.Function`, torch's or any other, found on the Python stack
    non-reentrant    a pair of saved-tensor hooks, whose closure holds the function to run again
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

Context = Callable[[], AbstractContextManager[Any]]

_APPLY = torch.autograd.Function.apply.__code__
_WAY_OUT = (
    "Enter packattn.packed inside it, or pass cu_seqlens to packattn.scaled_dot_product_attention"
)


def open_regions() -> list[object]:
    """Everything around the caller that might run it a second time."""
    return [*_pack_hooks(), *_running_functions()]


def recompute_within(region: object, context: Context) -> None:
    if isinstance(region, BackwardCFunction):
        _around_backward(region, context)
    elif isinstance(region, type):
        raise RuntimeError(
            f"packattn.packed cannot follow attention into the backward of {region.__name__}, "
            f"whose forward takes no ctx. {_WAY_OUT}"
        )
    elif (frame := _checkpoint_frame(region)) is not None:
        frame.recompute_fn = _within(frame.recompute_fn, context)
    elif not getattr(region, "__qualname__", "").startswith("save_on_cpu."):
        raise RuntimeError(
            f"packattn.packed cannot tell whether the saved-tensor hook {region!r} recomputes "
            f"attention. {_WAY_OUT}"
        )


def _pack_hooks() -> list[object]:
    """Only the top of this stack can be read, so take it apart and put it back."""
    autograd: Any = torch._C._autograd
    hooks = []
    while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
    return [pack for pack, _ in hooks]


def _running_functions() -> list[object]:
    """The `ctx` of each `autograd.Function` whose forward is running, or failing that its class."""
    found: list[object] = []
    frame = inspect.currentframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code is _APPLY:
            found.append(_ctx_of(frame) or caller.f_locals["cls"])
        frame = caller
    return found


def _ctx_of(forward: FrameType) -> BackwardCFunction | None:
    names, rest, _, values = inspect.getargvalues(forward)
    arguments = [*(values.get(name) for name in names), *values.get(rest or "", ())]
    return arguments[0] if arguments and isinstance(arguments[0], BackwardCFunction) else None


def _checkpoint_frame(pack_hook: object) -> Any:
    if inspect.isfunction(pack_hook) and pack_hook.__qualname__.startswith("_checkpoint_hook."):
        frame = inspect.getclosurevars(pack_hook).nonlocals.get("frame")
        return frame if hasattr(frame, "recompute_fn") else None
    return None


def _within(function: Callable[..., object], context: Context) -> Callable[..., object]:
    def wrapper(*args: object, **kwargs: object) -> object:
        with context():
            return function(*args, **kwargs)

    return wrapper


def _around_backward(node: Any, context: Context) -> None:
    """If the backward raises, the engine itself restores the thread's modes."""
    stack = ExitStack()

    def enter(gradients: object) -> None:
        stack.pop_all()  # what a backward that raised left behind
        stack.enter_context(context())

    node.register_prehook(enter)
    node.register_hook(lambda *gradients: stack.close())
