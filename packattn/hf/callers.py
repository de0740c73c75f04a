"""The modules whose calls packattn does not intercept, read from the stack.

PEFT's wrappers are not transformers models, and `model.forward(...)` goes around `model(...)`.
Either may drop an argument, or misread a packed row, out of the inner model's sight.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from packattn.hf import batch, model_call

Caller = tuple[Any, dict[str, Any]]


def around(model: Any, method: str, kind: type[nn.Module], package: str = "") -> Iterator[Caller]:
    """Each module of this kind that holds `model` and is running `method`, and its variables.

    With `package`, only a method that is defined there counts.
    """
    running = _running(method, kind, package)
    return (caller for caller in running if model_call.holds(caller[0], model))


def stock_heads(model: Any) -> Iterator[Caller]:
    """Each model around `model` that is in a `forward` of transformers', and its arguments."""
    return map(_with_arguments, around(model, "forward", PreTrainedModel, "transformers."))


def models() -> Iterator[Caller]:
    """Each model that is in its `forward`, innermost first, and its arguments as they now are."""
    return map(_with_arguments, _running("forward", PreTrainedModel, ""))


def _with_arguments(caller: Caller) -> Caller:
    model, variables = caller
    names = batch.parameter_names(model.__class__)
    return model, {name: variables.get(name) for name in names} | variables.get("kwargs", {})


def _running(method: str, kind: type[nn.Module], package: str) -> Iterator[Caller]:
    frame = inspect.currentframe()
    while frame is not None:
        source = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == method and source.startswith(package):
            module = frame.f_locals.get("self")
            if isinstance(module, kind):
                yield module, dict(frame.f_locals)
        frame = frame.f_back
