"""The collator: concatenates documents into a batch of tensors, with their `cu_seqlens`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from packattn.packing import columns
from packattn.packing.examples import IGNORE, Example, positions_of, unbatched
from packattn.packing.images import IMAGE_INPUTS, cut_image, join_images, read_images
from packattn.packing.packer import next_fit
from packattn.packing.pieces import MAX_CAPACITY, check_choice, check_integer
from packattn.packing.planning.plan import Limits

Targets: TypeAlias = Literal["auto", "next_token", "token", "document"]


class Collator:
    """Joins documents into a batch with the keys that transformers expects.

    An example is a list of token ids, or a mapping with `input_ids`. Its `labels`, `label`,
    `loss_mask`, `completion_mask`, `assistant_masks`, `attention_mask`, `token_type_ids` and
    `seq_lengths` are honoured, and so are a processor's `pixel_values`, their grids or sizes, and
    `mm_token_type_ids`. Other columns are left out, with an error if models take them as input, and
    a warning if they are arrays of numbers. No examples give a batch of padding.

    Args:
        capacity: The most tokens in a row, and so in a document.
        rows: Pads to `[rows, capacity]`, filling the rows in order. The default is one flat row
            with no padding, however many tokens that is.
        max_documents: The most documents in a row. With `rows`, every shape and integer in the
            batch is then constant, as `torch.compile` and CUDA graphs want.
        pad_token_id: Any id in the vocabulary. Boundaries are never inferred from it.
        overlong: Whether a document over the capacity is an "error", or is cut by "truncate".
        targets: "next_token" ignores each document's first label, which the model's shift would
            have the document before predict. "token" keeps it, for masked language models and
            tagging. "document" gives `labels` of `[documents]`. "auto" is "document" if the
            examples have one label each, and otherwise "next_token".
        ignore_columns: Columns to leave out unread, with no error or warning.
    """

    _ignored: frozenset[str] = frozenset()  # for a Collator that was pickled without it

    def __init__(
        self,
        capacity: int | None = None,
        *,
        rows: int | None = None,
        max_documents: int | None = None,
        pad_token_id: int = 0,
        overlong: Literal["error", "truncate"] = "error",
        targets: Targets = "auto",
        ignore_columns: Iterable[str] = (),
    ) -> None:
        sizes = {"capacity": capacity, "rows": rows, "max_documents": max_documents}
        for name, size in sizes.items():
            if size is not None:
                check_integer(size, name, most=MAX_CAPACITY)
        check_choice(overlong, "overlong", ("error", "truncate"))
        check_choice(targets, "targets", get_args(Targets))
        if capacity is None and (rows is not None or overlong == "truncate"):
            raise ValueError("rows and overlong='truncate' each need a capacity")
        if rows is None and max_documents is not None:
            raise ValueError("max_documents fixes the shapes of a padded batch, so it needs rows")
        self._capacity, self._rows, self._max_documents = capacity, rows, max_documents
        self._pad_token_id = check_integer(pad_token_id, "pad_token_id", least=0)
        self._overlong, self._targets = overlong, targets
        self._ignored = columns.check_ignored(ignore_columns)

    def __call__(self, examples: Sequence[Any]) -> dict[str, Any]:
        """The batch. Each row's padding is one more document in `cu_seq_lens_q`, as in TRL.

        `input_ids`, `labels` and `position_ids` are int64 `[rows, length]`. `seq_idx` is int32: it
        numbers the documents through the batch, and is -1 in padding.
        """
        if isinstance(examples, Mapping):
            raise TypeError("a Collator takes a list of examples, got one mapping")
        pairs = [self._read(row, f"example {index}") for index, row in enumerate(examples)]
        read = [example for example, _ in pairs]
        lengths = [length for example in read for length in example.lengths]
        rows = self._arrange(lengths)
        width = self._capacity if self._rows and self._capacity else max(sum(lengths), 1)
        real = np.arange(width) < np.array([sum(row) for row in rows])[:, None]

        def spread(parts: Sequence[NDArray[np.int64]], padding: int) -> torch.Tensor:
            grid = np.full(real.shape, padding, dtype=np.int64)
            if parts:
                grid[real] = np.concatenate(parts)
            return torch.from_numpy(grid)

        batch: dict[str, Any] = {
            "input_ids": spread([example.ids for example in read], self._pad_token_id),
            "position_ids": spread([positions_of(lengths)], 0),
            "seq_idx": spread([np.repeat(np.arange(len(lengths)), lengths)], -1).int(),
        }
        if types := _of_all([example.types for example in read], "token_type_ids"):
            batch["token_type_ids"] = spread(types, 0)
        images = join_images([own for _, own in pairs])
        given = [example.modalities for example in read if example.modalities is not None]
        if given and (images or any(modalities.any() for modalities in given)):
            parts = [np.zeros_like(x.ids) if x.modalities is None else x.modalities for x in read]
            batch["mm_token_type_ids"] = spread(parts, 0)
        batch.update(images)
        if (labels := self._document_labels(read)) is not None:
            batch["labels"] = labels
        else:
            batch["labels"] = spread([example.labels for example in read], IGNORE)
            if self._targets != "token":
                batch["labels"][batch["position_ids"] == 0] = IGNORE

        seqlens = []
        for row in rows:
            seqlens += row if sum(row) == width else [*row, width - sum(row)]
        longest = max(seqlens)
        if self._max_documents is not None:
            seqlens += [0] * (len(rows) * (self._max_documents + 1) - len(seqlens))
            longest = width
        offsets = torch.tensor([0, *itertools.accumulate(seqlens)], dtype=torch.int32, device="cpu")
        batch.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
        batch.update(max_length_q=longest, max_length_k=longest)
        return batch

    def _read(self, row: Any, name: str) -> tuple[Example, dict[str, torch.Tensor]]:
        """The example, and its images."""
        if not isinstance(row, Mapping):
            return self._fit(Example(row, name), name), {}
        row = self._select(unbatched(row), name)
        return self._fit(Example(row, name), name), read_images(row, name)

    def _fit(self, example: Example, name: str) -> Example:
        longest = max(example.lengths, default=0)
        if self._capacity is None or longest <= self._capacity:
            return example
        if self._overlong == "error" or len(example.lengths) > 1:
            raise ValueError(
                f"{name} has a document of {longest} tokens, over the capacity of "
                f"{self._capacity}. Raise that, or give single documents and overlong='truncate'"
            )
        if example.modalities is not None and example.modalities[self._capacity :].any():
            raise cut_image(name, self._capacity)
        targets = example.labels[1:] != IGNORE
        if example.label is None and targets.any() and not targets[: self._capacity - 1].any():
            warnings.warn(
                f"truncating to {self._capacity} tokens removed every target of a document, so "
                "nothing is learnt from it",
                stacklevel=2,
            )
        example.keep(slice(self._capacity))
        return example

    def _select(self, row: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        row = {key: value for key, value in row.items() if key not in self._ignored}
        columns.check_unread({k: x for k, x in row.items() if k not in IMAGE_INPUTS}, name)
        if self._targets in ("next_token", "token"):
            return columns.without_document_label(row, name)
        if self._targets == "auto" and all(row.get(k) is not None for k in ("label", "labels")):
            warnings.warn(
                "examples have both label and labels, so labels is left out of the batch. Choose "
                "with targets or ignore_columns",
                stacklevel=2,
            )
        return row

    def _arrange(self, lengths: list[int]) -> list[list[int]]:
        """The lengths in each row."""
        if self._rows is None or self._capacity is None:
            return [lengths]
        limits = Limits(self._capacity, self._max_documents or len(lengths))
        starts = next_fit(np.array(lengths, dtype=np.int64), limits)
        rows = [lengths[start:stop] for start, stop in itertools.pairwise(starts)]
        if len(rows) > self._rows:
            raise ValueError(
                f"{len(lengths)} documents of {sum(lengths)} tokens in all need {len(rows)} rows "
                f"of {self._capacity}, but rows={self._rows}. Give the sampler the same capacity, "
                "rows and max_documents"
            )
        return rows + [[]] * (self._rows - len(rows))

    def _document_labels(self, read: list[Example]) -> torch.Tensor | None:
        if self._targets not in ("auto", "document"):
            return None
        labels = _of_all([example.label for example in read], "a label for the whole document")
        if not labels and self._targets == "auto":
            return None
        if len(labels) != len(read) or any(len(example.lengths) != 1 for example in read):
            raise ValueError("labels for documents need one document and one label in each example")
        stacked = torch.from_numpy(np.stack(labels) if labels else np.zeros(0, dtype=np.int64))
        stacked = stacked.float() if stacked.is_floating_point() else stacked.long()
        if self._rows is None or self._max_documents is None:
            return stacked
        spare = self._rows * self._max_documents - len(stacked)
        return torch.cat([stacked, stacked.new_full((spare, *stacked.shape[1:]), IGNORE)])


def _of_all(values: list[NDArray[Any] | None], what: str) -> list[NDArray[Any]]:
    """The values if every example has one, and nothing if none has."""
    found = [value for value in values if value is not None]
    if 0 < len(found) < len(values):
        index = next(i for i, value in enumerate(values) if value is None)
        raise ValueError(f"example {index} lacks {what}, which others in the batch have")
    return found
