"""The modules around a model whose calls packattn does not intercept, read from the stack.

PEFT's wrappers are not transformers models, and `model.forward(...)` goes around `model(...)`.
Either may drop an argument, or misread a packed row, out of the inner model's sight.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from packattn.hf import model_call


def around(
    model: Any, method: str, kind: type[nn.Module], package: str = ""
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each module of this kind that holds `model` and is running `method`, and its variables.

    With `package`, only a method that is defined there counts.
    """
    frame = inspect.currentframe()
    while frame is not None:
        source = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == method and source.startswith(package):
            module = frame.f_locals.get("self")
            if isinstance(module, kind) and model_call.holds(module, model):
                yield module, dict(frame.f_locals)
        frame = frame.f_back
