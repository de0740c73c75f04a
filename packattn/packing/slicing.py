"""Removes an example's padding, or cuts it, in every column that has a number for each token."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packattn.packing import columns
from packattn.packing.examples import TOKEN_COLUMNS, as_array, unbatched
from packattn.packing.images import IMAGE_COLUMNS


def ids_of(example: Any) -> Any:
    return example["input_ids"] if isinstance(example, Mapping) else example


def unpadded(example: Any, index: int) -> Any:
    example = unbatched(example) if isinstance(example, Mapping) else example
    ids = example.get("input_ids") if isinstance(example, Mapping) else example
    if isinstance(ids, str) or not hasattr(ids, "__len__"):
        raise ValueError(f"example {index} must be token ids or have input_ids; tokenise it first")
    if not isinstance(example, Mapping) or example.get("attention_mask") is None:
        return example
    real = as_array(example["attention_mask"]) != 0
    return example if real.all() else _select(example, real, index)


def cut(example: Any, start: int, stop: int, index: int) -> Any:
    if not isinstance(example, Mapping):
        return example[start:stop]
    if example.get("seq_lengths") is not None:
        raise ValueError("an example with seq_lengths is already packed, and cannot be cut")
    if inputs := columns.model_inputs(example):
        raise ValueError(
            f"example {index} is over the capacity, and cutting it would not cut its "
            f"{', '.join(sorted(inputs))} to match. Raise the capacity, or set overlong to 'drop'"
        )
    part = _select(example, slice(start, stop), index)
    if part.get("position_ids") is not None:
        part["position_ids"] = as_array(part["position_ids"]) - start
    return part


def _select(example: Mapping[str, Any], tokens: Any, index: int) -> dict[str, Any]:
    part, length = dict(example), len(example["input_ids"])
    for key, value in example.items():
        known = key in TOKEN_COLUMNS and as_array(value).ndim > 0
        is_whole = key in ("label", "seq_lengths") or key in IMAGE_COLUMNS
        if is_whole or not (known or columns.is_numeric_array(value)):
            continue
        if len(value) == length:
            part[key] = as_array(value)[tokens]
        elif known:
            raise ValueError(f"example {index} has {length} input_ids, but {len(value)} {key}")
    return part
