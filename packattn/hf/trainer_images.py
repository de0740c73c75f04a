"""What `PackedTrainer` adds to `Collator` for a model that takes images."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from packattn.packing.examples import IGNORE, as_array
from packattn.packing.images import has_images

_PLACEHOLDERS = "image_token_id", "video_token_id"
# The token type of text that is attended causally, where that is not 0.
_CAUSAL_TYPES = {"paligemma": 1}


class ImageRules:
    """Read from a config, so that a worker needs no copy of the model."""

    def __init__(self, config: Any, *, typed: bool, ignores_images: bool) -> None:
        ids = (getattr(config, name, None) for name in _PLACEHOLDERS)
        self._placeholders = [x for x in ids if x is not None]
        self._text_type = _CAUSAL_TYPES.get(config.model_type, 0) if typed else None
        self._ignores_images = ignores_images

    def complete(self, row: dict[str, Any]) -> dict[str, Any]:
        """Keeps the tokens that hold an image's place out of the default labels."""
        ids = as_array(row["input_ids"])
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            return row  # `Example` names the fault
        is_placeholder = np.isin(ids, self._placeholders)
        if has_images(row):
            if row.get("labels") is None:
                return row | {"labels": np.where(is_placeholder, IGNORE, ids)}
        elif is_placeholder.any() and not self._ignores_images:
            warnings.warn(
                "an example has the tokens of an image but no pixel_values, so the model trains "
                "without that image. Keep all the columns that the processor returns",
                stacklevel=2,
            )
        return row

    def with_token_types(self, rows: list[Any]) -> list[Any]:
        """Text that came from the tokenizer has none, and may share a batch with images."""
        if self._text_type is None or not any(map(has_images, rows)):
            return rows
        mappings = (row if isinstance(row, Mapping) else {"input_ids": row} for row in rows)
        return [
            row
            if has_images(row) or row.get("token_type_ids") is not None
            else {**row, "token_type_ids": np.full(len(row["input_ids"]), self._text_type)}
            for row in mappings
        ]


def as_padding(batch: dict[str, Any], first_document: int) -> dict[str, Any]:
    """Turns a batch's last documents into padding. Their images still go through the tower."""
    padding = batch["seq_idx"] >= first_document
    for key, value in {"seq_idx": -1, "labels": IGNORE, "position_ids": 0}.items():
        batch[key] = batch[key].masked_fill(padding, value)
    return batch
