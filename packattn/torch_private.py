"""The private details of torch that packattn relies on. A name that has gone fails the import.

How checkpointing works inside is more than a name, so `check_checkpointing` tries it out. What only
runs a peer in the benchmark stays with that peer, in bench/contenders.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])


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

# `torch.compiler.disable`, but it imports Dynamo only at the first call, since that takes seconds.
disable_dynamo: Callable[[_Function], _Function] = lookup("_disable_dynamo")

# The fused kernels behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
fused_attention_layers = (
    lookup("_native_multi_head_attention"),
    lookup("_transformer_encoder_layer_fwd"),
)

_graph_task_id: Callable[[], int] = lookup("_C._current_graph_task_id")


def in_backward() -> bool:
    return _graph_task_id() >= 0


def skip_frame(function: _Function) -> _Function:
    """Dynamo never starts a graph at `function`, but still may at the functions that it calls."""
    importlib.import_module("torch._dynamo.eval_frame")
    lookup("_dynamo.eval_frame.skip_code")(function.__code__)
    return function


# A module's call, and its forward hooks.

# The method that runs the hooks and `forward`. Every `__call__` and `Module.compile` ends in it.
MODULE_CALL = "_call_impl"


def check_module_call() -> None:
    overridden = type("Trial", (nn.Identity,), {MODULE_CALL: lambda *_: "overridden"})
    if overridden()("not overridden") != "overridden":
        raise _changed(f"calling a module should call its `{MODULE_CALL}`")


_global_pre_hooks: dict[int, Any] = lookup("nn.modules.module._global_forward_pre_hooks")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(_hook_table(module, "_forward_hooks"))


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(_global_pre_hooks or _hook_table(module, "_forward_pre_hooks"))


def remove_forward_hooks(module: nn.Module, functions: Collection[object]) -> None:
    """For hooks that have no handle, because they came from a pickle."""
    for name, flags in (
        ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
        ("_forward_hooks", "_forward_hooks_always_called"),
    ):
        hooks = _hook_table(module, name)
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            _hook_table(module, flags).pop(key, None)


def _hook_table(module: nn.Module, name: str) -> dict[int, Any]:
    table: dict[int, Any] | None = vars(module).get(name)
    if table is None:
        raise _changed(f"a module should keep hooks in `{name}`")
    return table


# The checkpointed regions that are open. torch has no public way to ask.

_top_saved_tensor_hooks = lookup("_C._autograd._top_saved_tensors_default_hooks")
_pop_saved_tensor_hooks = lookup("_C._autograd._pop_saved_tensors_default_hooks")
_push_saved_tensor_hooks = lookup("_C._autograd._push_saved_tensors_default_hooks")
_FUNCTION_APPLY = lookup("autograd.Function.apply.__code__")


def active_pack_hooks() -> list[object]:
    """Of every open `saved_tensors_hooks`. Only the top can be read, so pop all and push back."""
    pairs = []
    while (top := _top_saved_tensor_hooks(True)) is not None:
        pairs.append(top)
        _pop_saved_tensor_hooks()
    for pack, unpack in reversed(pairs):
        _push_saved_tensor_hooks(pack, unpack)
    return [pack for pack, _ in pairs]


def is_save_on_cpu(pack_hook: object) -> bool:
    return getattr(pack_hook, "__qualname__", "").startswith("save_on_cpu.")


def wrap_recomputation(
    pack_hook: object, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> bool:
    """Wraps what a non-reentrant checkpoint will run again. False if the hook is not of one."""
    if not (
        inspect.isfunction(pack_hook) and pack_hook.__qualname__.startswith("_checkpoint_hook.")
    ):
        return False
    region: Any = inspect.getclosurevars(pack_hook).nonlocals.get("frame")
    if not hasattr(region, "recompute_fn"):
        return False
    region.recompute_fn = wrap(region.recompute_fn)
    return True


def running_autograd_functions() -> list[object]:
    """The `ctx` of each `autograd.Function` whose forward is running; its class if it has none."""
    found: list[object] = []
    frame = inspect.currentframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code is _FUNCTION_APPLY:
            found.append(_ctx_of(frame) or caller.f_locals["cls"])
        frame = caller
    return found


def _ctx_of(forward: FrameType) -> BackwardCFunction | None:
    names, rest, _, values = inspect.getargvalues(forward)
    arguments = [*(values.get(name) for name in names), *values.get(rest or "", ())]
    return arguments[0] if arguments and isinstance(arguments[0], BackwardCFunction) else None


@functools.cache
def check_checkpointing() -> None:
    """Raises unless the functions above find a real checkpoint of each kind.

    One that went unnoticed would give wrong gradients and no error. The trial has a thread of its
    own, where none of the caller's modes, hooks or checkpoints is active.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_try_checkpointing).result()


def _try_checkpointing() -> None:
    contexts: list[object] = []
    recomputed: list[bool] = []

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            recomputed.append(True)
            return function(*args, **kwargs)

        return wrapper

    class Trial(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            contexts.extend(running_autograd_functions())
            ctx.save_for_backward(x)
            return x.clone()

    def region(x: Tensor) -> Any:
        for hook in active_pack_hooks():
            wrap_recomputation(hook, noting)
        return Trial.apply(x)  # type: ignore[no-untyped-call]

    x = torch.zeros(1, device="cpu", requires_grad=True)
    out = checkpoint(region, x, use_reentrant=False, preserve_rng_state=False)
    ctx = out.grad_fn  # in torch 2.11, it keeps its saved tensors only while `out` lives
    if contexts != [ctx]:
        raise _changed("`autograd.Function.apply` should call `forward(ctx, ...)` from Python")
    if not (ctx.saved_tensors and recomputed):  # reading a saved tensor runs the region again
        raise _changed("a checkpoint's pack hook should hold `frame.recompute_fn` in its closure")


def _changed(detail: str) -> RuntimeError:
    return RuntimeError(
        f"packattn relies on a private detail that is different in torch {torch.__version__}: "
        f"{detail}. Upgrade packattn, or use an earlier torch"
    )
