"""Reads `PackedTrainer`'s data sets: the columns that the model uses, and each row's length."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from packattn.hf.trainer_images import ImageRules, as_padding
from packattn.hf.trainer_text import TextReader
from packattn.packing import Collator, columns
from packattn.packing.examples import IGNORE, Example, unbatched
from packattn.packing.images import IMAGE_COLUMNS, has_images, join_images
from packattn.packing.pieces import as_lengths

_PADDING = {"input_ids": 0, "labels": IGNORE, "position_ids": 0, "seq_idx": -1}
_PADDING |= {"token_type_ids": 0, "mm_token_type_ids": 0}
_SPOT_CHECKS = 8  # rows that are read to confirm a column of lengths


class ExampleReader:
    """Carries or refuses each column that `model` would use. Workers get a pickled copy.

    Attributes:
        carried, refused: The names of those columns.
    """

    def __init__(
        self,
        model: Any,
        label_names: Sequence[str],
        ignored: frozenset[str],
        remove_unused: bool,
        text: TextReader | None = None,
    ) -> None:
        used = _forward_parameters(model) | {*label_names} | columns.KEYWORD_INPUTS
        self._typed = "token_type_ids" in used
        unused = {"token_type_ids"} if remove_unused and not self._typed else set()
        self._images, read = None, columns.READ_COLUMNS
        if "pixel_values" in used:
            skipped = "pixel_values" in ignored
            self._images = ImageRules(model.config, typed=self._typed, ignores_images=skipped)
            read |= IMAGE_COLUMNS & used | {"mm_token_type_ids"}
        self.carried = read - ignored - unused
        self.refused = used - read - ignored
        self._ignored, self._remove_unused = ignored, remove_unused
        self._text = text or TextReader(None, "auto", ignored)

    def read(self, dataset: Any, index: int) -> Example:
        return Example(self.select(dataset[index], f"example {index}"), f"example {index}")

    def lengths(self, dataset: Any, counts_padding: bool, length_column: str) -> Any:
        """The real tokens of each row. With `counts_padding`, what an Arrow row stores."""
        shown = _arrow_columns(dataset)
        if "input_ids" in shown & self.carried and (counts_padding or not shown & self.refused):
            masked = "attention_mask" in shown & self.carried and not counts_padding
            lengths = _arrow_lengths(dataset, masked)
            if lengths is not None:
                return lengths
        if self._images and (lengths := self._stored_lengths(dataset, length_column)) is not None:
            return lengths
        with self._text.counting():
            return [len(self.read(dataset, index).ids) for index in range(len(dataset))]

    def shortest_with_images(self, dataset: Any, lengths: Any, capacity: int) -> Any:
        """The shortest example that has images, if it fits a pack. Or else None."""
        shown = _arrow_columns(dataset)
        if self._images is None or (shown and shown.isdisjoint(IMAGE_COLUMNS & self.carried)):
            return None
        order = np.argsort(lengths, kind="stable")
        fitting = order[np.asarray(lengths)[order] <= capacity].tolist()
        rows = (self.select(dataset[index], f"example {index}") for index in fitting)
        return next(filter(has_images, rows), None)

    def collate_packed(
        self,
        examples: Sequence[Any],
        capacity: int,
        overlong: Literal["error", "truncate"],
        stand_in: Any = None,
    ) -> dict[str, Any]:
        """A batch with no image gets the example `stand_in`, as padding.

        Ranks wait for each other in a tower's collectives, so all must run it if one does.
        """
        rows = [self.select(row, f"example {index}") for index, row in enumerate(examples)]
        if overlong == "truncate":
            if self._images:
                self._images.refuse_cuts(rows, capacity)
            rows = [_truncate_pack(row, capacity) for row in rows]
        collate = Collator(capacity, overlong=overlong, targets="next_token")
        if stand_in is not None and not any(map(has_images, rows)):
            documents = sum(len(Example(row, "an example").lengths) for row in rows)
            return as_padding(collate(self._typed_alike([*rows, stand_in])), documents)
        batch = collate(self._typed_alike(rows))
        if self._typed and not rows:  # some models demand them in training
            batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
        return batch

    def collate_padded(self, examples: Sequence[Any]) -> dict[str, Any]:
        """For evaluation: one example in each row."""
        collate = Collator(targets="next_token")
        selected = [self.select(row, "an example to evaluate") for row in examples]
        rows = [collate([row]) for row in self._typed_alike(selected)]
        if len({"token_type_ids" in row for row in rows}) > 1:
            raise ValueError("an example lacks token_type_ids, which others in the batch have")
        if any("mm_token_type_ids" in row for row in rows):
            rows = [{"mm_token_type_ids": torch.zeros_like(row["input_ids"])} | row for row in rows]
        batch = {
            key: pad_sequence([row[key][0] for row in rows], batch_first=True, padding_value=value)
            for key, value in _PADDING.items()
            if key in rows[0]
        }
        seq_idx, images = batch.pop("seq_idx"), join_images(rows)
        batch["attention_mask"] = (seq_idx >= 0).long()
        if images and not (seq_idx > 0).any():  # the model places each row's images itself
            del batch["position_ids"]
        return batch | images

    def _typed_alike(self, rows: list[Any]) -> list[Any]:
        return self._images.with_token_types(rows) if self._images else rows

    def _stored_lengths(self, dataset: Any, column: str) -> NDArray[Any] | None:
        """Those that a data set holds beside a transform, which would decode each row's images."""
        if not hasattr(dataset, "with_format") or column not in dataset.column_names:
            return None
        lengths = as_lengths(dataset.with_format("arrow")[column].to_numpy())
        for index in range(0, len(lengths), max(len(lengths) // _SPOT_CHECKS, 1)):
            if (real := len(self.read(dataset, index).ids)) != lengths[index]:
                warnings.warn(
                    f"the column {column!r} gives {lengths[index]} for example {index}, which has "
                    f"{real} tokens, so PackedTrainer reads every example for its length",
                    stacklevel=2,
                )
                return None
        return lengths

    def select(self, row: Any, name: str) -> Any:
        """The row's tokens, with the other columns that the model is to get."""
        row = self._text.tokenised(row, name)
        if not isinstance(row, Mapping) or "input_ids" not in row:
            return row  # bare ids, or a row that `Example` refuses
        row = {key: value for key, value in unbatched(row).items() if key not in self._ignored}
        given = [key for key in row.keys() & self.refused if columns.holds_input(key, row[key])]
        columns.refuse_inputs(given, name)
        if not self._remove_unused:  # `Trainer` would pass the others as keywords
            columns.check_unread({k: row[k] for k in row.keys() - self.carried}, name)
        row = columns.without_document_label({k: row[k] for k in row.keys() & self.carried}, name)
        return self._images.complete(row) if self._images and "input_ids" in row else row


def _truncate_pack(row: Any, capacity: int) -> Any:
    """The sampler cuts a row with `seq_lengths` as a whole, where `Collator` goes by documents."""
    if not isinstance(row, Mapping) or row.get("seq_lengths") is None:
        return row
    example = Example(row, "an example with seq_lengths")
    if len(example.ids) <= capacity:
        return row
    if has_images(row):
        raise ValueError(f"an example with seq_lengths and images is over {capacity} tokens long")
    lengths = np.diff(np.minimum(np.cumsum(example.lengths), capacity), prepend=0)
    example.keep(slice(capacity))
    return {
        "input_ids": example.ids,
        "labels": example.labels,
        "token_type_ids": example.types,
        "seq_lengths": lengths[lengths > 0],
    }


def _forward_parameters(model: Any) -> frozenset[str]:
    """With those of its base classes, to which a subclass may pass its keywords."""
    inherited = [vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base)]
    return frozenset(
        name
        for forward in (model.forward, *inherited)
        for name, parameter in inspect.signature(forward).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )


def _arrow_columns(dataset: Any) -> set[str]:
    """The stored columns that a `datasets.Dataset`'s rows show, if no transform alters them."""
    if not hasattr(dataset, "with_format") or dataset.format["type"] == "custom":
        return set()
    shows_all = dataset.format["output_all_columns"]
    return set(dataset.column_names if shows_all else dataset.format["columns"])


def _arrow_lengths(dataset: Any, masked: bool) -> NDArray[np.int64] | None:
    """Reads no ids. None if a row is malformed, so that reading the rows can name it."""
    from pyarrow import ArrowNotImplementedError, null, types
    from pyarrow.compute import list_flatten, list_value_length

    names = ["input_ids", "attention_mask"] if masked else ["input_ids"]
    if types.is_nested(getattr(dataset.data.schema.field("input_ids").type, "value_type", null())):
        return None  # as a processor returns them, in a batch of one
    tables = dataset.with_format("arrow").select_columns(names).iter(1024 if masked else 65_536)
    parts = [np.zeros(0, dtype=np.int64)]
    for table in tables:
        try:
            sizes = [list_value_length(table[name]).to_numpy() for name in names]
        except ArrowNotImplementedError:  # not a column of lists
            return None
        if not np.array_equal(sizes[0], sizes[-1]):  # a missing list is NaN, which equals nothing
            return None
        lengths = sizes[0].astype(np.int64)
        if masked:
            padding = np.flatnonzero(list_flatten(table["attention_mask"]).to_numpy() == 0)
            lengths -= np.diff(np.searchsorted(padding, lengths.cumsum()), prepend=0)
        parts.append(lengths)
    return np.concatenate(parts)
