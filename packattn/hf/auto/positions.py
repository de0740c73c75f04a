"""The positions that a model would give the tokens of a padded batch."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from torch import nn

from packattn.hf import positions, quirks
from packattn.hf.auto.fold import Array
from packattn.hf.auto.rows import PaddedRows

_COUNT_THE_MASK = frozenset({"opt"})
_NORM_AFTER_ROPE = "hunyuan"  # its weights are not invariant under rotation
_has_only_rope: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def of_padded(model: Any, rows: PaddedRows) -> Array:
    """`[rows, length]`. Most models count columns, so padding on the left moves a document."""
    if "position_ids" in rows.inputs:
        return rows.inputs["position_ids"]
    first = positions.first_position(model)
    if first and "input_ids" in rows.inputs:  # RoBERTa's family skips the padding id
        counted = rows.inputs["input_ids"] != first - 1
        return np.asarray(counted.cumsum(1) * counted + first - 1)
    if model.config.get_text_config().model_type in _COUNT_THE_MASK:
        return np.asarray(rows.real.cumsum(1) - 1)
    return np.broadcast_to(np.arange(rows.real.shape[1]) + first, rows.real.shape)


def from_zero_if_relative(model: Any, padded: Array, real: Array) -> Array:
    """Under RoPE alone only distances matter, so rows can share a prefix whatever their padding."""
    firsts = np.take_along_axis(padded, real.argmax(1)[:, None], 1)
    if not firsts.any() or not _is_relative(model) or passes_a_rope_limit(model, padded):
        return padded
    return np.asarray(padded - firsts)


def passes_a_rope_limit(model: Any, padded: Array) -> bool:
    """Past it, RoPE's frequencies depend on the batch's last position."""
    limits = positions.rope_limits(model.config.get_text_config())
    return any(padded.max() >= rope.limit for rope in limits)


def _is_relative(model: Any) -> bool:
    """Only running a model shows that for sure, so it must be of a type that the sweep has run."""
    if not quirks.is_checked(model) or model.config.model_type.startswith(_NORM_AFTER_ROPE):
        return False
    if model not in _has_only_rope:
        config = model.config.get_text_config()
        modules = dict(model.named_modules())
        has_rope = any(type(x).__name__.endswith("RotaryEmbedding") for x in modules.values())
        has_table = any(
            isinstance(x, nn.Embedding) and "pos" in name for name, x in modules.items()
        )
        scales_queries = any("llama_4_scaling_beta" in rope for rope in positions.ropes(config))
        _has_only_rope[model] = has_rope and not has_table and not scales_queries
    return _has_only_rope[model]
