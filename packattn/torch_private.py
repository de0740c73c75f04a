"""The private details of torch that packattn relies on. A name that has gone fails the import.

How checkpointing works inside is more than a name, so `check_checkpointing` tries it out. What only
runs a peer in the benchmark stays with that peer, in bench/contenders.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Collection, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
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
is_jit_tracing: Callable[[], bool] = lookup("jit.is_tracing")
is_functorch_active: Callable[[], bool] = lookup("_C._are_functorch_transforms_active")

# The kernels behind SDPA on a CPU. Unlike SDPA itself, they return and take the LSE.
cpu_flash_forward: Callable[..., tuple[Tensor, Tensor]] = lookup(
    "_scaled_dot_product_flash_attention_for_cpu"
)
cpu_flash_backward: Callable[..., tuple[Tensor, Tensor, Tensor]] = lookup(
    "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)

# `copy_` for a list of tensors, as one op.
copy_each: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = lookup("_foreach_copy_")

if torch.backends.cuda.is_built():
    current_raw_stream: Callable[[int], int] = lookup("_C._cuda_getCurrentRawStream")

# `torch.compiler.disable`, but it imports Dynamo only at the first call, since that takes seconds.
disable_dynamo: Callable[[_Function], _Function] = lookup("_disable_dynamo")

# The fused kernels behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
fused_attention_layers = (
    lookup("_native_multi_head_attention"),
    lookup("_transformer_encoder_layer_fwd"),
)

# An op that takes functions, as `checkpoint` and `cond` are under Dynamo.
HigherOrderOperator: type = lookup("_ops.HigherOrderOperator")

_graph_task_id: Callable[[], int] = lookup("_C._current_graph_task_id")


def in_backward() -> bool:
    return _graph_task_id() >= 0


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def version_of(x: Tensor) -> int:
    """How often `x` was written in place. Inference mode does not count."""
    return 0 if x.is_inference() else x._version


def is_view_of(x: Tensor, base: Tensor) -> bool:
    """Or `base` itself. Autograd then takes `x`'s gradient to `base`."""
    return x is base or x._base is base


def graph_break(reason: str) -> None:
    """For code that Dynamo is tracing. With `fullgraph=True`, the error gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def traced_within(function: Callable[..., Any], mode: TorchFunctionMode) -> Callable[..., Any]:
    """`function` under `mode`, as the body of a higher-order op that Dynamo is tracing.

    Dynamo takes entering a mode for a side effect, which such a body may not have. Leaving it
    undoes that, so those two steps alone are let through.
    """
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer

    def body(*args: Any, **kwargs: Any) -> Any:
        allow(lambda: torch._C._push_on_torch_function_stack(mode))
        result = function(*args, **kwargs)
        allow(lambda: torch._C._pop_torch_function_stack())
        return result

    return body


def skip_frame(function: _Function) -> _Function:
    """Dynamo never starts a graph at `function`, but still may at the functions that it calls."""
    importlib.import_module("torch._dynamo.eval_frame")
    lookup("_dynamo.eval_frame.skip_code")(function.__code__)
    return function


# Autograd for an op, and a class as an input of a graph.

_BELOW_AUTOGRAD = lookup("_C._after_autograd_keyset")
_below_autograd = lookup("_C._AutoDispatchBelowAutograd")
_set_forward_grad = lookup("autograd.forward_ad._set_fwd_grad_enabled")
_one_level = lookup("_functorch.utils.enable_single_level_autograd_function")
_SequenceKey = lookup("utils._pytree.SequenceKey")
_OneLevelFunction = lookup("autograd.function._SingleLevelFunction")


def register_autograd(
    name: str,
    check: Callable[..., None],
    save: Callable[[Any, tuple[Any, ...], Any], None],
    backward: Callable[..., tuple[Any, ...]],
) -> None:
    """In place of torch.library's, which fails under `torch.func.grad` and drops tangents.

    This kernel runs once for each level of `torch.func`, and `check` sees that level's tensors.
    The op must return several tensors, as a tuple or a list.
    """
    namespace, _, base = name.partition("::")
    op = getattr(getattr(torch.ops, namespace), base).default
    container = list if len(op._schema.returns) == 1 else tuple

    def redispatch(keys: Any, args: tuple[Any, ...]) -> Any:
        with _below_autograd():
            return op.redispatch(keys & _BELOW_AUTOGRAD, *args)

    def forward(ctx: Any, keys: Any, *args: Any) -> tuple[Tensor, ...]:
        outer = is_functorch_active()  # `apply` turns both modes off, but outer levels need them
        with torch.set_grad_enabled(outer), _set_forward_grad(outer):
            results = tuple(redispatch(keys, args))
        save(ctx, args, results)
        return results

    methods = {"forward": forward, "backward": lambda *given: (None, *backward(*given))}
    function: Any = type(base, (_OneLevelFunction,), {n: staticmethod(methods[n]) for n in methods})

    def kernel(keys: Any, *args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        check(*tensors)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return redispatch(keys, args)
        with _one_level():
            return container(function.apply(keys, *args))

    _register_kernel(name, "Autograd", kernel)


def register_pytree(
    cls: type, flatten: Callable[[Any], list[Any]], unflatten: Callable[..., Any]
) -> None:
    """Lets `torch.export` and `torch.func` see the tensors inside a `cls`."""
    lookup("utils._pytree.register_pytree_node")(
        cls,
        lambda value: (flatten(value), None),
        lambda children, _: unflatten(*children),
        serialized_type_name=f"packattn.{cls.__name__}",
        flatten_with_keys_fn=lambda value: (
            [(_SequenceKey(i), child) for i, child in enumerate(flatten(value))],
            None,
        ),
    )


# Watching an op, in every thread and under every kind of compiled code.

_BELOW_BACKEND_SELECT = lookup("_C._dispatch_keyset_full_after")(
    lookup("_C.DispatchKey.BackendSelect")
)
_has_kernel = lookup("_C._dispatch_has_kernel_for_dispatch_key")


def watch_op(name: str, watcher: Callable[[dict[str, Any], Any], None], when: Sized) -> bool:
    """While `when` is not empty, `watcher` gets the named arguments and the result of each call.

    Returns False if there is no such op. The kernel goes on BackendSelect, the one dispatch key
    that every call has, and that only factory ops use. It stays for good, because removing a kernel
    that another thread is running would crash.
    """
    namespace, _, base = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    if packet is None:
        return False
    if _has_kernel(name, "BackendSelect"):
        raise _changed(f"`{name}` should have no BackendSelect kernel")
    op = packet.default
    names = [argument.name for argument in op._schema.arguments]

    @skip_frame
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = op._handle.redispatch_boxed(keys & _BELOW_BACKEND_SELECT, *args, **kwargs)
        if when:
            watcher(dict(zip(names, args, strict=False), **kwargs), result)
        return result

    _register_kernel(name, "BackendSelect", kernel)
    return True


def _register_kernel(name: str, key: str, kernel: Callable[..., Any]) -> None:
    namespace, _, base = name.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    library.impl(base, kernel, key, with_keyset=True)
    _libraries.append(library)


_libraries: list[object] = []  # a library takes its kernels with it when it is collected


# A module's call, and its forward hooks.

# The method that runs the hooks and `forward`. Every `__call__` and `Module.compile` ends in it.
MODULE_CALL = "_call_impl"
# The method by which `DataParallel` copies a module.
REPLICATE: str = lookup("nn.Module._replicate_for_data_parallel").__name__


def is_compiled_in_place(module: nn.Module) -> bool:
    """`Module.compile` keeps the `MODULE_CALL` that the module had at that time."""
    return module._compiled_call_impl is not None


def check_module_call() -> None:
    overridden = type("Trial", (nn.Identity,), {MODULE_CALL: lambda *_: "overridden"})
    if overridden()("not overridden") != "overridden":
        raise _changed(f"calling a module should call its `{MODULE_CALL}`")


_global_pre_hooks: dict[int, Any] = lookup("nn.modules.module._global_forward_pre_hooks")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(_hook_table(module, "_forward_hooks"))


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(_global_pre_hooks) or has_own_forward_pre_hooks(module)


def has_own_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(_hook_table(module, "_forward_pre_hooks"))


def remove_forward_hooks(module: nn.Module, functions: Collection[object]) -> None:
    """For hooks that have no handle, as in a pickle or a copy."""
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
    """The `ctx` of each `autograd.Function` whose forward is running; its class if it has none.

    A compiled graph runs as one too. It is left out, because its backward is already traced.
    """
    found: list[object] = []
    frame = inspect.currentframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code is _FUNCTION_APPLY and not hasattr(caller.f_locals["cls"], "_aot_id"):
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
