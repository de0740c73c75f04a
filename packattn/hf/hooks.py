"""Forward hooks that read a batch's boundaries, and refuse what is unsafe.

transformers' registries never see a model's arguments, and some models call neither. So every
`PreTrainedModel` gets a pair of hooks, which do nothing unless it uses packattn. Inner models get
them too, since PEFT and TRL bypass the outer one's.

What the hooks find lasts only for the forward. Layers get it as an argument, from the mask
function, so checkpointing recomputes them with the same boundaries.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from packattn.hf import refusals
from packattn.hf.boundaries import EXPLICIT, Documents, find_documents, text_positions
from packattn.hf.refusals import refuse
from packattn.layout import Layout, segments_of
from packattn.parallel import SplitLayout

NAME = "packattn"
_PACKED_CACHE = "_holds_packed_documents"

_Function = TypeVar("_Function", bound=Callable[..., Any])
eager: Callable[[_Function], _Function] = torch.compiler.disable
_at_trace_time: Callable[[_Function], _Function] = torch.compiler.assume_constant_result


@dataclass
class Forward:
    """One call of one model."""

    model: Any
    outer: Forward | None
    frame: FrameType | None  # torch's, which runs for as long as the call does; None if compiled
    shape: tuple[int, ...] | None = None  # (rows, length); None for an image or audio tower
    documents: Documents | None = None  # None for a tower, and when continuing from a cache
    attended: bool = False

    def covers(self, config: Any) -> bool:
        """Whether layers with this config work on the model's tokens."""
        own = self.model.config
        return config is None or type(config) in (type(own), type(own.get_text_config()))


class _Running(threading.local):
    forward: Forward | None = None


running = _Running()
_sound: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_attend_when_compiled: set[type] = set()


def install() -> None:
    """Hook each model as it registers its first child, and those that exist already."""
    nn.modules.module.register_module_module_registration_hook(lambda parent, *_: _attach(parent))
    for candidate in gc.get_objects():
        _attach(candidate)


def note_attention() -> None:
    if torch.compiler.is_compiling():
        _note_while_tracing()
    else:
        for forward in _open_forwards():
            forward.attended = True


@_at_trace_time
def _note_while_tracing() -> bool:
    """Runs when the graph is traced and never again, so what it notes has to last."""
    _attend_when_compiled.update(type(forward.model) for forward in _open_forwards())
    return True


def _open_forwards() -> list[Forward]:
    forwards = [running.forward]
    while forwards[-1] is not None:
        forwards.append(forwards[-1].outer)
    return [forward for forward in forwards if forward is not None]


def _attach(model: Any) -> None:
    if not issubclass(type(model), PreTrainedModel) or "_forward_pre_hooks" not in vars(model):
        return
    if _before not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before, with_kwargs=True)
        model.register_forward_hook(_after, always_call=True)


def _uses_packattn(model: Any) -> bool:
    return bool(model.config._attn_implementation == NAME)


def _before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _uses_packattn(model):
        frame = None if torch.compiler.is_compiling() else sys._getframe(1)
        return _enter(model, args, kwargs, frame)
    if isinstance(kwargs.get("layout"), (Layout, SplitLayout)) and not model.config.sub_configs:
        raise ValueError(
            f'layout needs attn_implementation="{NAME}", but {type(model).__name__} has '
            f'"{model.config._attn_implementation}", which would ignore it'
        )
    return None


def _after(model: Any, _: object, output: Any) -> None:
    if _uses_packattn(model):
        _leave(model, output)


@eager
def _enter(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
) -> Any:
    outer = running.forward
    while outer is not None and not _encloses(outer, model):
        outer = outer.outer
    running.forward = forward = Forward(model, outer, frame)

    names = _parameters(model.__class__)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if model.config.is_encoder_decoder or arguments.get("encoder_hidden_states") is not None:
        raise refuse(model, "it has cross-attention, for which a batch gives no boundaries")
    ids = arguments.get("input_ids")
    if (tokens := arguments.get("inputs_embeds") if ids is None else ids) is None:
        return None
    if model not in _sound:
        refusals.check_structure(model)
        _sound.add(model)
    if tokens.ndim != (3 if ids is None else 2):
        raise refuse(model, "its input must be input_ids of [rows, length], or their embeddings")

    forward.shape = rows, length = tuple(tokens.shape[:2])
    if outer is not None and outer.shape is not None and outer.covers(model.config):
        if outer.shape == forward.shape:
            forward.documents = outer.documents
            return None
        if outer.documents is not None and outer.documents.packed:
            raise refuse(outer.model, "it adds or removes tokens, which moves the boundaries")
    if _continues(model, arguments, length):
        return None

    forward.documents = find_documents(arguments, rows, length, tokens.device)
    changes = _complete(model, arguments, forward.documents, rows, length)
    named = [changes.pop(name, value) for name, value in zip(names, args, strict=False)]
    keywords = {name: value for name, value in (kwargs | changes).items() if name != "layout"}
    return (*named, *args[len(named) :]), keywords


@eager
def _leave(model: Any, output: Any) -> None:
    forward = next((each for each in _open_forwards() if each.model is model), None)
    if forward is None:
        return
    running.forward = forward.outer
    if output is None or forward.shape is None:  # it raised, or it is a tower
        return
    if not forward.attended and type(model) not in _attend_when_compiled:
        raise refuse(model, "it never calls transformers' attention interface")
    if forward.documents is not None and forward.documents.packed:
        parts = output.values() if isinstance(output, dict) else output
        for value in parts if isinstance(output, (dict, tuple)) else ():
            if isinstance(value, Cache):
                setattr(value, _PACKED_CACHE, True)


def _encloses(outer: Forward, model: nn.Module) -> bool:
    """After a KeyboardInterrupt torch skips `_after`, so a forward on record may have ended."""
    if outer.model is model or not any(module is model for module in outer.model.modules()):
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outer.frame:
        frame = frame.f_back
    return frame is outer.frame


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    """The names of `forward`'s arguments, in order."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    if any(parameter.kind is inspect.Parameter.VAR_POSITIONAL for parameter in parameters):
        inherited = next(
            (base for base in kind.__bases__ if issubclass(base, PreTrainedModel)), None
        )
        return _parameters(inherited) if inherited else ()
    return tuple(parameter.name for parameter in parameters if parameter.kind in named)


def _cache(arguments: dict[str, Any]) -> Any:
    """By type, since its name differs among versions of transformers."""
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def _continues(model: Any, arguments: dict[str, Any], length: int) -> bool:
    """Whether the keys are a cache's, and not just these tokens. Each row is then one document."""
    mask = arguments.get("attention_mask")
    prepared = mask is not None and getattr(mask, "ndim", 4) != 2
    cache = _cache(arguments)
    if cache is None or not (cache.is_compileable or cache.get_seq_length() > 0):
        if prepared:
            raise refuse(
                model,
                "a prepared attention_mask may hold any pattern. Give a [rows, length] mask, "
                "position_ids, cu_seq_lens_q or a layout",
            )
        return False

    packed = getattr(cache, _PACKED_CACHE, False) and cache.get_seq_length() > 0
    packed = packed or any(arguments.get(name) is not None for name in (*EXPLICIT, "seq_idx"))
    if not packed and length > 1 and (positions := text_positions(arguments)) is not None:
        if mask is None or not prepared:
            recent = None if mask is None else mask[:, -length:]
            rows = len(positions if recent is None else recent)
            batch = {"position_ids": positions, "attention_mask": recent}
            packed = find_documents(batch, rows, length, positions.device).packed
        else:  # padding has no mask here, but it never counts up, falls, and counts up again
            steps = positions.diff()
            packed = (((steps == 1).cumsum(-1) > 0) & (steps != 1))[:, :-1] & (steps[:, 1:] == 1)
            packed = bool(packed.any())
    if packed:
        raise refuse(model, "packed documents cannot continue from a cache, or fill a static one")
    return True


def _complete(
    model: Any, arguments: dict[str, Any], documents: Documents, rows: int, length: int
) -> dict[str, Tensor]:
    """Checks a packed batch, and gives the arguments that make each document run as if alone."""
    changes: dict[str, Tensor] = {}
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if documents.packed:
        refusals.check_packed(model, length)
        refusals.warn_if_unchecked(model)
        layout = documents.layout
        shared = isinstance(layout, Layout) and segments_of(layout).prefixes is not None
        if shared and arguments.get("labels") is not None:
            raise refuse(
                model,
                "its loss has each token predict the next, which is wrong for shared prefixes. "
                "Take the loss from the logits, with layout.target_indices()",
            )
        if "position_ids" not in _parameters(model.__class__):
            raise refuse(model, "it takes no position_ids, so positions cannot restart")
        if positions is None:
            positions = changes["position_ids"] = documents.position_ids(rows, length)
        if mask is not None and mask.dtype != torch.bool:
            changes["attention_mask"] = (mask != 0).to(mask.dtype)  # it may hold segment ids

    # RoBERTa and its kin count from after the padding id, where collators count from 0.
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    offset = hasattr(embeddings, "create_position_ids_from_inputs_embeds")
    collated = documents.packed or (mask is None and _cache(arguments) is None)
    if offset and positions is not None and collated:
        first = documents.position_ids(rows, length).to(positions.device) == 1
        from_zero = (first & (positions == 1)).any() | (positions == 0).all()
        changes["position_ids"] = positions + from_zero * (embeddings.padding_idx + 1)
    return changes
