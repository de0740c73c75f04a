"""What `auto_pack` changes on a model, and how that is undone, copied and pickled.

A backbone gets a `forward` of its own, since sentence-transformers calls that and runs no hook. It
is a bound method, because accelerate unwraps one by binding it again.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import nn

from packattn import torch_private
from packattn.hf import model_call, transformers_private
from packattn.hf.auto import backbone, head_hooks, planning
from packattn.hf.auto.state import STATE, State, state_of
from packattn.hf.batch import ModelArguments
from packattn.hf.implementations import NAME, uses_packattn

_INNER = "_packattn_inner_forward"  # the `forward` that another library had set, or None


def add(model: Any, heads: Sequence[Any], state: State) -> None:
    """For a backbone, and transformers' models around it, outermost first."""
    for config in (model.config, model.config.get_text_config(), *(x.config for x in heads)):
        if not uses_packattn(config):
            state.own_attention.append(
                (config, transformers_private.attn_implementation_of(config))
            )
            transformers_private.set_attn_implementation(config, NAME)
    vars(model)[STATE] = state
    _wrap(model)
    for head in reversed(heads):
        head_hooks.add(head)


def remove(model: Any, heads: Sequence[Any]) -> None:
    own = vars(model)
    for config, name in own.pop(STATE).own_attention:
        transformers_private.set_attn_implementation(config, name)
    for head in heads:
        head_hooks.remove(head)
    head_hooks.record(None)
    if _is_bound_to(model, _forward_of(model.__class__)):  # or else it stays, and passes calls on
        del own["forward"], own[torch_private.REPLICATE]
        if (inner := own.pop(_INNER)) is not None:
            own["forward"] = inner


@model_call.never_compiled
def is_left_to_backbone(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `model(...)` has no need to read the batch, as a backbone's `forward` will."""
    if state_of(model) is not None:
        _wrap(model)
        return True
    state = next(_states_inside(model), None)
    return state is not None and not planning.is_already_packed(
        ModelArguments(model, args, kwargs), state
    )


def _states_inside(module: nn.Module) -> Iterator[State]:
    """A head may have been built around its backbone after `auto_pack`. Layers are not searched."""
    for child in module.children():
        if (state := state_of(child)) is not None:
            yield state
        elif not isinstance(child, nn.ModuleList):
            yield from _states_inside(child)


def _wrap(model: Any) -> None:
    """Unless that is done. A library that takes its own wrapper off may take this one with it."""
    own = vars(model)
    is_bare = "forward" not in own or _is_bound_to(model, type(model).forward)
    if is_bare or _INNER not in own:
        own[_INNER] = None if is_bare else own["forward"]
        _bind(model)


def after_loading(model: Any) -> None:
    """A pickle holds a bound method by its name, and so gives back the class's own."""
    if _INNER in vars(model) and _is_bound_to(model, type(model).forward):
        _bind(model)


def _bind(model: Any) -> None:
    vars(model)["forward"] = MethodType(_forward_of(model.__class__), model)
    vars(model)[torch_private.REPLICATE] = MethodType(_replicate, model)


def _is_bound_to(model: Any, function: Callable[..., Any]) -> bool:
    """By its code, since FSDP changes a model's class."""
    bound = getattr(vars(model).get("forward"), "__func__", None)
    return getattr(bound, "__code__", None) is function.__code__


@functools.cache
def _forward_of(kind: Any) -> Callable[..., Any]:
    @torch_private.skip_frame
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = vars(model)[_INNER] or MethodType(type(model).forward, model)
        if (state := state_of(model)) is None:
            return inner(*args, **kwargs)
        if uses_packattn(model.config):
            return backbone.run(model, state, inner, args, kwargs)
        state.warn_once("auto_pack has stopped, because the config's attention was changed since")
        return inner(*args, **kwargs)

    # Trainers read the signature. With `functools.wraps`, accelerate would unwrap this one too.
    vars(forward)["__signature__"] = inspect.signature(kind.forward)
    forward.__doc__ = kind.forward.__doc__
    return forward


def _replicate(model: Any) -> Any:
    """`DataParallel` copies a module's attributes, so a replica would run the original."""
    replica = getattr(type(model), torch_private.REPLICATE)(model)
    if _is_bound_to(model, _forward_of(model.__class__)):
        _bind(replica)
    return replica


_replicate.__name__ = torch_private.REPLICATE  # what a pickle looks up
