"""One row of a data set, read as tokens, targets and document boundaries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORE = -100  # the label of a token that is no target, as in torch's cross entropy
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "token_type_ids", *LOSS_MASKS)


class Example:
    """Checks a row, and strips any padding that it came with.

    Attributes:
        ids: int64 `[tokens]`.
        labels: int64 `[tokens]`: the row's own or else `ids`, and `IGNORE` where a mask is 0.
        types: Its `token_type_ids`, if it has any.
        modalities: Its `mm_token_type_ids`, which are 0 for text, if it has any.
        label: The label of the whole document, if it has one.
        lengths: Of its documents. A row that is already packed names them in `seq_lengths`.
    """

    def __init__(self, row: Any, name: str) -> None:
        self._name = name
        self._row = row = row if isinstance(row, Mapping) else {"input_ids": row}
        if row.get("input_ids") is None:
            raise ValueError(f"{name} has no input_ids, only {list(row)}; tokenise it first")
        self.ids = self._integers("input_ids")
        self.label = self._document_label()
        given = row.get("labels") is not None and as_array(row["labels"]).ndim > 0
        self.labels = self._per_token("labels") if given else self.ids
        multimodal = row.get("mm_token_type_ids") is not None
        self.modalities = self._per_token("mm_token_type_ids") if multimodal else None
        if self.modalities is not None and not given:  # an image's tokens only hold its place
            self.labels = np.where(self.modalities == 0, self.labels, IGNORE)
        for mask in LOSS_MASKS:
            if row.get(mask) is not None:
                self.labels = np.where(self._mask(mask), self.labels, IGNORE)
        typed = row.get("token_type_ids") is not None
        self.types = self._per_token("token_type_ids") if typed else None
        real = None if row.get("attention_mask") is None else self._mask("attention_mask")
        if real is not None and not real.all():
            self.keep(real)
        self.lengths = self._lengths()
        if row.get("position_ids") is not None:
            positions = self._integers("position_ids")
            if real is not None and positions.shape == real.shape:
                positions = positions[real]
            if not np.array_equal(positions, positions_of(self.lengths)):
                raise ValueError(
                    f"{name} has position_ids that do not count from 0 in each document. Remove "
                    "them; if the row is already packed, name its documents in seq_lengths"
                )

    def keep(self, tokens: slice | NDArray[np.bool_]) -> None:
        self.ids, self.labels = self.ids[tokens], self.labels[tokens]
        self.types = None if self.types is None else self.types[tokens]
        self.modalities = None if self.modalities is None else self.modalities[tokens]
        self.lengths = [len(self.ids)]

    def _document_label(self) -> NDArray[Any] | None:
        for key in ("label", "labels"):
            if self._row.get(key) is not None:
                value = as_array(self._row[key])
                if key == "label" or value.ndim == 0:
                    if value.dtype.kind not in "biuf":
                        raise ValueError(f"{self._name}: {key} must be a number, got {value!r}")
                    return value
        return None

    def _lengths(self) -> list[int]:
        if self._row.get("seq_lengths") is None:
            return [len(self.ids)]
        lengths: list[int] = self._integers("seq_lengths").tolist()
        if sum(lengths) != len(self.ids) or min(lengths, default=0) < 0:
            raise ValueError(
                f"{self._name}: seq_lengths must add up to its {len(self.ids)} tokens, "
                f"got {lengths}"
            )
        return lengths

    def _integers(self, key: str) -> NDArray[np.int64]:
        values = as_array(self._row[key])
        if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
            raise ValueError(
                f"{self._name}: {key} must be a flat list of integers, "
                f"got {values.dtype} of shape {list(values.shape)}"
            )
        return values.astype(np.int64, copy=False)

    def _per_token(self, key: str) -> NDArray[np.int64]:
        return self._check_length(key, self._integers(key))

    def _mask(self, key: str) -> NDArray[np.bool_]:
        values = self._check_length(key, as_array(self._row[key]))
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(f"{self._name}: {key} must hold only 0 and 1")
        return values.astype(bool)

    def _check_length(self, key: str, values: NDArray[Any]) -> NDArray[Any]:
        if values.shape != self.ids.shape:
            raise ValueError(
                f"{self._name} has {len(self.ids)} input_ids, but {key} has shape "
                f"{list(values.shape)}"
            )
        return values


def unbatched(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A processor returns even one example as a batch, with `input_ids` of `[1, length]`."""
    ids: Any = row.get("input_ids")
    if not hasattr(ids, "__len__") or len(ids) != 1 or as_array(ids[0]).ndim != 1:
        return row
    per_token = (*TOKEN_COLUMNS, "mm_token_type_ids", "position_ids")
    return {key: x[0] if key in per_token and x is not None else x for key, x in row.items()}


def as_array(values: Any) -> NDArray[Any]:
    try:
        return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except ValueError:  # ragged, which the caller refuses by its dtype
        return np.asarray(values, dtype=object)


def positions_of(lengths: list[int]) -> NDArray[np.int64]:
    counts = np.array(lengths, dtype=np.int64)
    starts: NDArray[np.int64] = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(starts), dtype=np.int64) - starts
