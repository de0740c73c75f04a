"""The model calls that are in progress on this thread.

A record lasts only for the forward. Layers get the documents as an argument, from the mask
function, so gradient checkpointing recomputes them with the same boundaries. Where a checkpoint
holds more than layers, and builds the mask again, the record is reopened for it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from packattn import torch_private
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers.batches import MixerBatches
from packattn.sdpa import checkpoints

_Function = TypeVar("_Function", bound=Callable[..., Any])

# For functions that read or write the record, which a compiled graph would not do at each call.
never_compiled: Callable[[_Function], _Function] = torch.compiler.disable


@dataclass
class ModelCall:
    """One call of one packattn model."""

    model: Any
    outer: ModelCall | None  # the call of the model that holds this one, as a head holds a backbone
    arguments_read: bool = False
    shape: tuple[int, int] | None = None  # (rows, length); None for an image or audio tower
    documents: BatchDocuments | None = None  # None for a tower, and when decoding from a cache
    boundaries: dict[str, Any] = field(default_factory=dict)  # as `forward` gets them
    counted_tokens: Tensor | None = None  # those in the model's losses, if it has any
    deterministic: bool | None = None  # the user's keyword, if there was one
    shares_prefixes: bool = False  # `auto_pack` has merged rows, which only a causal mask allows
    has_labels: bool = False
    keeps_some_logits: bool = False
    checkpoints: list[object] = field(default_factory=list)  # that need not reopen this call
    reopened: bool = False
    attended: bool = False
    mixed: bool = False  # a mixer has been given one document at a time, or their boundaries
    mixer_batches: dict[tuple[str, torch.device], MixerBatches] = field(default_factory=dict)
    finished: bool = False  # `forward` has returned, though the model's forward hooks may still run

    def covers(self, config: Any) -> bool:
        """Whether layers with this config work on the model's tokens, as a tower's do not."""
        own = self.model.config
        return config is None or type(config) in (type(own), type(own.get_text_config()))

    def reached_attention(self) -> bool:
        return self.attended or type(self.model) in _attend_when_compiled


class _ThreadState(threading.local):
    call: ModelCall | None = None


_thread = _ThreadState()
_attend_when_compiled: set[type] = set()


def current() -> ModelCall | None:
    """The innermost call that has not finished."""
    return next(_open_calls(), None)


def unfinished(model: Any) -> ModelCall | None:
    """The innermost call, if it is of `model` and has not finished."""
    call = _thread.call
    return call if call is not None and call.model is model and not call.finished else None


def begin(model: Any, undo: list[Callable[[], None]]) -> ModelCall:
    """Opens a call, and adds to `undo` what closes it."""
    if _thread.call is not None and _thread.call.reopened and not torch_private.in_backward():
        _thread.call = None  # left by a backward that raised
    undo.append(functools.partial(setattr, _thread, "call", _thread.call))
    holders = (call for call in _open_calls() if holds(call.model, model))
    _thread.call = call = ModelCall(model, outer=next(holders, None))
    call.checkpoints = checkpoints.open_regions()
    return call


def reopen_for_recomputation(call: ModelCall) -> None:
    """Makes each checkpoint that began inside `call` run inside it the second time too."""
    for region in checkpoints.open_regions():
        if region not in call.checkpoints:
            call.checkpoints.append(region)
            twin = replace(call, outer=None, checkpoints=[], reopened=True)
            try:
                checkpoints.recompute_within(region, functools.partial(_reopened, twin))
            except RuntimeError:  # most such regions only offload or compress what is saved
                warnings.warn(
                    f"packattn cannot tell whether {region!r} runs a part of "
                    f"{type(call.model).__name__} again in the backward. If it does, give that "
                    "part the boundaries as arguments, or use torch.utils.checkpoint",
                    stacklevel=2,
                )


@contextlib.contextmanager
def _reopened(call: ModelCall) -> Iterator[None]:
    before, _thread.call = _thread.call, replace(call, checkpoints=checkpoints.open_regions())
    try:
        yield
    finally:
        _thread.call = before


def note_attention() -> None:
    """Records that the open calls have reached packattn's attention function."""
    if torch.compiler.is_compiling():
        _note_while_tracing()
    else:
        for call in _open_calls():
            call.attended = True


def note_mixer() -> None:
    for call in _open_calls():
        call.mixed = True


def _note_classes() -> bool:
    """Runs when a graph is traced and not when it is reused, so it notes classes and not calls."""
    _attend_when_compiled.update(type(call.model) for call in _open_calls())
    return True


_note_while_tracing: Callable[[], bool] = torch.compiler.assume_constant_result(_note_classes)


def _open_calls() -> Iterator[ModelCall]:
    call = _thread.call
    while call is not None:
        if not call.finished:
            yield call
        call = call.outer


def holds(outer: Any, model: Any) -> bool:
    return outer is not model and any(module is model for module in outer.modules())
