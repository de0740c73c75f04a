"""Finds the module in which two runs of a document first differ."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packattn.model_check.batch import LocatedBatch, thin
from packattn.model_check.interface import tensors
from packattn.model_check.probe import ModelProbe
from packattn.model_check.tolerances import relative_error

_MOST_TOKENS, _MOST_FEATURES = 64, 256  # that are kept of each module's input and output


class WatchedDocument(NamedTuple):
    batch: LocatedBatch
    number: int  # of the document in that batch
    tokens: int | None = None  # only this many are compared


def first_to_differ(
    probe: ModelProbe, a: WatchedDocument, b: WatchedDocument, tolerance: float, training: bool
) -> str | None:
    """The first module to turn inputs that agree into outputs that do not."""
    first, second = _trace(probe, a, training), _trace(probe, b, training)

    def differs(x: Tensor | None, y: Tensor | None) -> bool:
        if x is None or y is None or x.shape != y.shape:
            return False
        return relative_error(x, y) > tolerance

    wrong = [name for name in first if name in second and differs(first[name][1], second[name][1])]
    origins = (name for name in wrong if not differs(first[name][0], second[name][0]))
    return next(origins, wrong[0] if wrong else None)


def _trace(
    probe: ModelProbe, watched: WatchedDocument, training: bool
) -> dict[str, tuple[Tensor | None, Tensor | None]]:
    """The watched input and output of each module, in the order that they finish."""
    batch = watched.batch
    names = {module: name or type(module).__name__ for name, module in probe.model.named_modules()}
    inputs: dict[nn.Module, Tensor | None] = {}
    trace: dict[str, tuple[Tensor | None, Tensor | None]] = {}

    def watch(value: Any) -> Tensor | None:
        x = next((batch.by_token(x) for _, x in tensors(value) if x.ndim), None)
        if x is None:
            return None
        x = x[batch.places[watched.number]][: watched.tokens]
        if len(x) > _MOST_TOKENS:  # a convolution leaks only at the ends
            end = _MOST_TOKENS // 2
            x = torch.cat([x[:end], x[-end:]])
        return thin(x.reshape(len(x), -1), _MOST_FEATURES).to("cpu", copy=True)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[module] = watch((args, kwargs))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        trace.setdefault(names[module], (inputs.get(module), watch(output)))

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        probe.run(batch, training=training, hooked=True)
    return trace
