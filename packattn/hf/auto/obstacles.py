"""The reasons to leave a batch padded: each is a way in which packing would change a result."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from packattn.hf import batch, callers, heads, quirks
from packattn.hf.auto import head_hooks, positions
from packattn.hf.auto.fold import Array
from packattn.hf.auto.rows import PER_TOKEN, PaddedRows, is_per_token
from packattn.hf.auto.state import State
from packattn.hf.batch import ModelArguments
from packattn.hf.mixers import layers
from packattn.packing.examples import IGNORE

READS_PADDING = "its loss reads the outputs at padding"

_KNOWN = *PER_TOKEN, "inputs_embeds", "labels"  # Gemma 3's head hands down its labels
_WINDOWS = "sliding_window", "local_attention", "window_size"
_keywords: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class Head(NamedTuple):
    """What the stock head that is calling a backbone will read."""

    pools: bool = False  # one column of each row
    last_column: bool = False
    obstacle: str | None = None
    scored: Tensor | None = None  # bool [rows, length or one less]: the outputs in its loss


def calling_head(model: Any, state: State, shape: tuple[int, int]) -> Head:
    for head, arguments in callers.stock_heads(model):
        if heads.is_backbone(head):  # it only passes the call on
            continue
        keep = arguments.get("logits_to_keep")
        by_default = arguments.get("mc_token_ids", ()) is None  # GPT-2's choice head
        return Head(
            pools=heads.is_for_rows(head) or heads.inherits_row_head(head),
            last_column=by_default or (isinstance(keep, int) and keep == 1),
            obstacle=of_span_head(head, state.mask_span_padding),
            scored=_scored(head, arguments, shape),
        )
    return Head()


def of_span_head(head: Any, mask_span_padding: bool) -> str | None:
    if mask_span_padding or not head_hooks.has_span_head(head):
        return None
    return (
        "its span loss is a softmax over whole rows, padding included. mask_span_padding=True "
        "takes the padding out of that softmax, and packs"
    )


def of_subclass(model: Any) -> str | None:
    """Such a `forward` is inside the packing, and may pool or mix what it takes for a row."""
    if heads.overrides_stock_forward(model):
        return "it overrides a backbone's forward. Move that code to a module around the backbone"
    return None


def _scored(head: Any, arguments: Mapping[str, Any], shape: tuple[int, int]) -> Tensor | None:
    labels = arguments.get("labels")
    if labels is not None and arguments.get("shift_labels") is not None:
        labels = arguments["shift_labels"]
    if not isinstance(labels, Tensor) or labels.shape != shape or labels.is_floating_point():
        return None
    if type(head).__name__ == "ElectraForPreTraining":  # its loss goes by the mask
        return None
    scored: Tensor = labels != arguments.get("ignore_index", IGNORE)
    return scored[:, 1:] if heads.shifts_labels(head, arguments) else scored


def _unused_tensors(model: Any, arguments: ModelArguments) -> set[str]:
    """Keywords that no layer names, such as a column for the loss. They go on unchanged."""
    given = {name for name in arguments.extra_keywords if isinstance(arguments[name], Tensor)}
    if given and model not in _keywords:
        forwards = {type(module).forward for module in model.modules()}
        _keywords[model] = {"position_bias"}.union(*map(_names_in, forwards))
    return given and given - _keywords[model]


def _names_in(forward: Any) -> set[str]:
    """Its parameters, and the strings with which it may index `kwargs`."""
    constants = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_consts", ())
    return {*inspect.signature(forward).parameters, *(x for x in constants if isinstance(x, str))}


def in_arguments(model: Any, arguments: ModelArguments, shape: tuple[int, int]) -> Iterator[str]:
    if batch.is_prepared_mask(arguments.get("attention_mask")):
        yield "a prepared attention_mask may hold any pattern"
    unused = _unused_tensors(model, arguments)
    for name, value in arguments.items():
        if name in PER_TOKEN and value is not None and not is_per_token(value, shape):
            yield f"{name} is not [rows, length]"
        elif name not in (*_KNOWN, *unused) and _holds_tensors(value):
            yield f"packattn does not know which tokens {name} belongs to"


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)


def in_layers(model: Any, rows: PaddedRows, padded_positions: Array) -> Iterator[str]:
    config, length = model.config.get_text_config(), rows.real.shape[1]
    positions_alone = "position_ids" in rows.inputs and "attention_mask" not in rows.inputs
    if positions_alone and (np.diff(padded_positions) != 1).any():
        yield "its positions jump, and with no attention_mask that may or may not start a document"
    if effect := quirks.row_effect(model):
        yield f"its {effect}"
    yield from _in_mixers(model, rows)
    windows = [getattr(config, name, None) for name in _WINDOWS]
    if any(isinstance(x, int) and 0 < x < 2 * length for x in windows) and rows.has_gaps:
        yield "its sliding window counts the padding inside a row"
    drops_the_last = padded_positions[rows.real].max() < padded_positions.max()
    if drops_the_last and positions.passes_a_rope_limit(model, padded_positions):
        yield "its RoPE frequencies depend on the last position, which is in the padding"
    limits = [getattr(config, "attention_chunk_size", None)]
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4
        limits.append(config.floor_scale)
    if (limit := min(filter(None, limits), default=None)) and max(length, rows.real.sum()) >= limit:
        yield f"it goes by a token's place in the row, once a batch has {limit} tokens"
    if getattr(config, "token_dropout", False) is True:  # ESM
        ids = rows.inputs.get("input_ids")
        if ids is not None and (ids == config.mask_token_id).any():
            yield "its token_dropout scales a row by its share of mask tokens"


def _in_mixers(model: Any, rows: PaddedRows) -> Iterator[str]:
    mixers = layers.mixers_of(model).kinds
    if mixers and rows.has_gaps:
        yield "its recurrent or convolution layers step through the padding inside a row"
    padded_left = (rows.real.any(1) & ~rows.real[:, 0]).any()
    if padded_left and not all(map(layers.ignores_left_padding, map(model.get_submodule, mixers))):
        yield "its recurrent or convolution layers carry state out of the padding on the left"


def in_head(model: Any, head: Head, rows: PaddedRows, causal: bool) -> Iterator[str]:
    real, scored = rows.real, rows.extras.get("scored")
    if scored is not None and (scored.astype(bool) & ~real[:, : scored.shape[1]]).any():
        yield (
            "its labels count predictions that are made at padding. Set those labels to "
            f"{IGNORE}; with padding on the left, a causal LM's first label is one of them"
        )
    has_pooler = getattr(model, "pooler", None) is not None
    if (has_pooler or (head.pools and not causal)) and not real[:, 0].all():
        yield "it pools a row's first column, which is padding"
    if head.last_column and not real[:, -1].all():
        yield "its head reads a row's last column, which is padding"
    if head.pools and causal and not real[np.arange(len(real)), _last_tokens(model, rows)].all():
        yield "its head looks for config.pad_token_id to find a row's last token, and finds padding"


def _last_tokens(model: Any, rows: PaddedRows) -> Array:
    """As a decoder's classification head finds them."""
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad is None or "input_ids" not in rows.inputs:
        return np.full(len(rows.real), -1)
    return np.asarray(((rows.inputs["input_ids"] != pad) * np.arange(rows.real.shape[1])).argmax(1))
