"""What `PackedTrainer` adds to `Collator` for a model that takes images."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from packattn.packing.examples import IGNORE, Example, as_array
from packattn.packing.images import cut_image, has_images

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
        """Keeps an image's tokens, and a bidirectional prefix, out of the default labels."""
        ids = as_array(row["input_ids"])
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            return row  # `Example` names the fault
        is_placeholder = np.isin(ids, self._placeholders)
        if has_images(row) and row.get("labels") is None:
            labels = np.where(is_placeholder, IGNORE, ids)
            if self._text_type and (types := row.get("token_type_ids")) is not None:
                labels = np.where(as_array(types) == self._text_type, labels, IGNORE)
            return row | {"labels": labels}
        if is_placeholder.any() and not has_images(row) and not self._ignores_images:
            warnings.warn(
                "an example has the tokens of an image but no pixel_values, so the model trains "
                "without that image. Keep all the columns that the processor returns",
                stacklevel=2,
            )
        return row

    def refuse_cuts(self, rows: list[Any], capacity: int) -> None:
        """For rows that are to be truncated. They may have no `mm_token_type_ids`."""
        for row in filter(has_images, rows):
            if np.isin(Example(row, "an example").ids[capacity:], self._placeholders).any():
                raise cut_image("an example", capacity)

    def with_token_types(self, rows: list[Any]) -> list[Any]:
        """Text from the tokenizer has none, but may share a batch with the processor's."""
        if self._text_type is None:
            return rows
        mappings = [row if isinstance(row, Mapping) else {"input_ids": row} for row in rows]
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
