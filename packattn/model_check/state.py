"""Puts a model in the state that one run needs, and puts back whatever the run changed."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SHARDING_WRAPPERS = ("FSDP", "FullyShardedDataParallel", "DeepSpeed")


def is_sharded(model: nn.Module) -> bool:
    """Such a model gathers its weights and reduces its gradients by state of its own."""
    wrapped = any(type(m).__name__.startswith(_SHARDING_WRAPPERS) for m in model.modules())
    return wrapped or any(
        hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id")
        for parameter in model.parameters()
    )


def is_compiled(model: nn.Module) -> bool:
    marks = ("_orig_mod", "_compiled_call_impl")  # of `torch.compile(model)` and `model.compile()`
    return any(getattr(m, mark, None) is not None for m in model.modules() for mark in marks)


def by_default(device: torch.device | str) -> contextlib.AbstractContextManager[Any]:
    """Entering a device makes compiled code recompile, so that is done only where needed."""
    device = torch.device(device)
    return contextlib.nullcontext() if torch.get_default_device() == device else device


@contextlib.contextmanager
def seeded(seed: int, devices: set[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                undo.callback(module.set_rng_state, module.get_rng_state(device), device)
                module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Dropout layers stay off. `train()` is not called: some adapters merge their weights in it."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = training and "Drop" not in type(module).__name__
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def eager_attention(model: nn.Module) -> Iterator[None]:
    """In place of packattn's, whose faults would be the same packed and alone."""
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    with contextlib.ExitStack() as undo:
        for config in configs:
            if str(name := getattr(config, "_attn_implementation", "")).startswith("packattn"):
                # The key "" leaves sub-configs as they are.
                undo.callback(setattr, config, "_attn_implementation", {"": name})
                config._attn_implementation = {"": "eager"}
        yield


class ModelState:
    """What a forward may change: attributes such as RoPE's caches, and running statistics."""

    def __init__(self, model: nn.Module) -> None:
        modules = [] if is_sharded(model) else list(model.modules())
        self._modules = [(module, type(module), _containers(module)) for module in modules]
        buffers = (x for module in modules for x in module.buffers(recurse=False))
        # A router's bias may be a parameter that the forward updates.
        vectors = (x for module in modules for x in module.parameters(recurse=False))
        vectors = (x for x in vectors if not nn.parameter.is_lazy(x) and x.ndim < 2)
        self._values = [
            (x, x.detach().to("cpu", copy=True))
            for x in itertools.chain(buffers, vectors)
            if _may_be_statistics(x)
        ]

    def restore(self) -> None:
        for module, kind, containers in self._modules:
            if type(module) is kind:  # a lazy module becomes another, and cannot go back
                for container, content in containers:
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, saved in self._values:
            if not torch.equal(tensor.cpu(), saved):
                tensor.data.copy_(saved)


def _containers(module: nn.Module) -> list[tuple[Any, Any]]:
    """Each with a shallow copy. Offloading replaces parameters at each call, so those are left."""
    attributes = vars(module)
    found = [attributes, *(value for name, value in attributes.items() if name != "_parameters")]
    return [
        (x, x.copy()) for x in found if type(x).__name__ in ("dict", "OrderedDict", "list", "set")
    ]


def _may_be_statistics(x: Tensor) -> bool:
    """A matrix of integers holds quantised weights, which are too large to copy."""
    if nn.parameter.is_lazy(x) or x.is_meta or x.layout != torch.strided:
        return False
    return x.ndim < 2 or (x.is_floating_point() and x.element_size() > 1)
