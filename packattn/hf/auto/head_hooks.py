"""Hooks on a stock head's layers, which lie past the backbone's exit.

They do nothing unless this thread's last call of a backbone asks for it. So they are safe in copies
of a layer, which PEFT makes.
"""

from __future__ import annotations

import re
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from packattn import torch_private
from packattn.hf import model_call
from packattn.hf.auto.fold import Array
from packattn.hf.auto.rows import to_device
from packattn.hf.auto.state import AutoPackStats

# transformers' modules that take hidden states through a few per-token layers to the vocabulary.
_VOCABULARY_HEAD = re.compile(r"LM(Prediction)?Head$")
_WORTH_A_COPY = 0.8  # the largest share of unique tokens at which gathering the logits pays
_NEVER_CHOSEN = -1e4  # its exp is 0, and it fits float16


class Exit(NamedTuple):
    """What a backbone returned."""

    hidden: weakref.ref[Tensor]
    version: int
    spread: Array | None  # the fold's, if the batch was packed
    span_mask: Tensor | None
    stats: AutoPackStats


class _HookState(threading.local):
    last: Exit | None = None
    spread: Tensor | None = None  # between a projection's two hooks


_thread = _HookState()


def record(last: Exit | None) -> None:
    _thread.last = last


def add(head: Any) -> None:
    """Replaces any that the head already has."""
    remove(head)
    if (projection := _projection_of(head)) is not None:
        projection.register_forward_pre_hook(_take_unique_tokens)
        projection.register_forward_hook(_spread_logits, prepend=True)
    if has_span_head(head):
        head.qa_outputs.register_forward_hook(_mask_span_logits)


def remove(head: Any) -> None:
    hooks = _take_unique_tokens, _spread_logits, _mask_span_logits
    for module in head.modules():
        torch_private.remove_forward_hooks(module, hooks)


def has_span_head(head: Any) -> bool:
    return isinstance(getattr(head, "qa_outputs", None), nn.Module)


def _projection_of(head: Any) -> nn.Module | None:
    for module in head.modules():
        kind = type(module)
        if kind.__module__.startswith("transformers.") and _VOCABULARY_HEAD.search(kind.__name__):
            return module  # type: ignore[no-any-return]
    projection = head.get_output_embeddings()
    # PEFT may have wrapped it, and then its adapter stays padded.
    projection = getattr(projection, "base_layer", projection)
    return projection if isinstance(projection, nn.Linear) else None


@model_call.never_compiled
def _take_unique_tokens(projection: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All the padding is one more token, so the logits are those of the padded hidden states."""
    _thread.spread = None
    if (last := _thread.last) is None or len(args) != 1 or not isinstance(x := args[0], Tensor):
        return None
    tokens = _tokens_of(x, last)
    if tokens is not None and not any(hasattr(p, "placements") for p in projection.parameters()):
        _, firsts, spread = np.unique(tokens, return_index=True, return_inverse=True)
        if len(firsts) <= _WORTH_A_COPY * tokens.size:
            _thread.spread = to_device(spread.reshape(tokens.shape), x.device)
            x = x.flatten(0, 1).index_select(0, to_device(firsts, x.device))[None]
    last.stats.projected += x.shape[:-1].numel()
    return (x,)


def _tokens_of(x: Tensor, last: Exit) -> Array | None:
    """If `x` is `hidden[:, start:stop]`, and that is unchanged, its packed tokens."""
    hidden = last.hidden()
    if last.spread is None or hidden is None or not torch_private.is_view_of(x, hidden):
        return None
    if x.stride() != hidden.stride() or x.shape[::2] != hidden.shape[::2]:
        return None
    if torch_private.version_of(hidden) != last.version:
        return None
    start = (int(x.storage_offset()) - int(hidden.storage_offset())) // hidden.shape[2]
    return last.spread[:, start : start + x.shape[1]]


@model_call.never_compiled
def _spread_logits(projection: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Tensor | None:
    spread, _thread.spread = _thread.spread, None
    return None if spread is None else F.embedding(spread.to(logits.device), logits.squeeze(0))


@model_call.never_compiled
def _mask_span_logits(layer: nn.Module, args: tuple[Any, ...], logits: Tensor) -> Tensor | None:
    mask = None if _thread.last is None else _thread.last.span_mask
    if mask is None or mask.shape != logits.shape[:2]:
        return None
    return logits.masked_fill(mask.to(logits.device)[..., None] == 0, _NEVER_CHOSEN)
