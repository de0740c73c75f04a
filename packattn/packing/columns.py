"""Which columns of an example may be left out of a batch without changing what a model learns."""

from __future__ import annotations

import numbers
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from packattn.packing.examples import TOKEN_COLUMNS, as_array

READ_COLUMNS = frozenset({*TOKEN_COLUMNS, "label", "position_ids", "seq_lengths"})

# Targets and boundaries that reach any model, though its `forward` does not name them.
KEYWORD_INPUTS = frozenset(
    {"shift_labels", "label_ids", "seq_idx", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"}
)
# A collator sees no model, so these are the names that transformers' and PEFT's models use.
_ARRAY_INPUTS = re.compile(
    r".*pixel_(values|mask).*|.*_grid_thw|.*_embeds|.*_(token_type|position)_ids"
    r"|(decoder|encoder|cross|global|pixel|feature|image|audio|visual|entity)_attention_mask"
    r"|(image|video|audio)s?|image_(sizes|patches|grids)|flattened_patches|aspect_ratio_(ids|mask)"
    r"|(audio_)?input_(features|values).*|audio_(input_ids|codes|labels|latents)|bbox"
    r"|(de|en)coder_(input_ids|outputs|hidden_states)|(task_type|lang|entity)_ids|langs"
    r"|(entity|router)_labels"
)
_NUMBER_INPUTS = re.compile(
    r"(next_sentence|sentence_order)_label|mc_(labels|token_ids)|(start|end)_positions"
)
_BOOKKEEPING = frozenset(
    {"document_ids", "length", "offset_mapping", "special_tokens_mask", "word_ids"}
)


def check_ignored(columns: Iterable[str]) -> frozenset[str]:
    names = frozenset(columns)
    if isinstance(columns, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"ignore_columns must be a list of names, got {columns!r}")
    return names


def check_unread(row: Mapping[str, Any], name: str) -> None:
    """Refuses the columns that models take as input, and warns of other arrays of numbers."""
    refuse_inputs(model_inputs(row), name)
    for key in row.keys() - READ_COLUMNS - _BOOKKEEPING:
        if is_numeric_array(row[key]) and holds_input(key, row[key]):
            _warn_left_out(key)


def model_inputs(row: Mapping[str, Any]) -> list[str]:
    """The unread columns that some model would take."""
    return [key for key in row.keys() - READ_COLUMNS if _is_model_input(str(key), row[key])]


def _is_model_input(key: str, value: Any) -> bool:
    if key in KEYWORD_INPUTS or _ARRAY_INPUTS.fullmatch(key):
        return is_numeric_array(value) and holds_input(key, value)
    return bool(_NUMBER_INPUTS.fullmatch(key)) and holds_input(key, value)


def refuse_inputs(keys: list[str], name: str) -> None:
    if keys:
        raise ValueError(
            f"{name} has {', '.join(sorted(keys))}, which a model takes as input but packattn "
            f"cannot pack. To train without that, pass ignore_columns={sorted(keys)}"
        )


def without_document_label(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """For a batch whose targets are tokens. `Trainer` would take `label` for a missing `labels`."""
    label, labels = row.get("label"), row.get("labels")
    if labels is not None and as_array(labels).ndim == 0:
        raise ValueError(
            f"{name} has one number in labels, but the targets are tokens. Give a label for each "
            "token, or pass ignore_columns=['labels'] to have the ids as targets"
        )
    if labels is None and is_numeric_array(label):
        raise ValueError(
            f"{name} has an array in label, but the targets of tokens are read from labels. "
            "Rename it, or pass ignore_columns=['label']"
        )
    if labels is None and holds_input("label", label):
        _warn_left_out("label")
    return {key: value for key, value in row.items() if key != "label"}


def holds_input(key: str, value: Any) -> bool:
    """Whether there are numbers in it. Processors also give token types to text, all of them 0."""
    if key == "mm_token_type_ids" and value is not None:
        return bool(as_array(value).any())
    if key in KEYWORD_INPUTS and isinstance(value, numbers.Number):  # such as an example's index
        return False
    while isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object):
        value = next((part for part in value if part is not None), None)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.size > 0 and value.dtype.kind in "biufc"
    return isinstance(value, numbers.Number) or (hasattr(value, "dtype") and 0 not in value.shape)


def is_numeric_array(value: Any) -> bool:
    is_array = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return is_array and holds_input("", value)


def _warn_left_out(key: str) -> None:
    warnings.warn(
        f"the column {key!r} is left out of the batch. If that is meant, pass "
        f"ignore_columns=[{key!r}]",
        stacklevel=2,
    )
