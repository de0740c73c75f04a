"""The examples that `verify` runs: choosing them, reading their documents, and joining those."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packattn.packing.columns import READ_COLUMNS, holds_input
from packattn.packing.examples import IGNORE, Example, as_array

Columns: TypeAlias = dict[str, Any]

MOST_READ = 1000
_MOST_TAKEN_WHOLE = 8
_ENOUGH_DOCUMENTS = 4


class SampleDocument(NamedTuple):
    example: int
    indices: Tensor  # of its tokens in that example
    per_token: dict[str, Tensor]  # each [tokens, ...]: input_ids, labels and any others
    others: dict[str, Tensor]  # such as images, which a batch joins along their first axis

    @property
    def ids(self) -> Tensor:
        return self.per_token["input_ids"]


def choose(examples: Iterable[Any]) -> dict[int, Columns]:
    """By index: all of a few. Of many, the shortest, the longest, and one with each column."""
    if isinstance(examples, (Mapping, str)):
        raise TypeError(f"examples must be a list or a data set, got a {type(examples).__name__}")
    first: dict[int, Columns] = {}
    chosen: dict[int, Columns] = {}
    lengths: dict[int, list[int]] = {}
    first_with: dict[str, int] = {}
    for index, given in enumerate(itertools.islice(examples, MOST_READ)):
        row = dict(given) if isinstance(given, Mapping) else {"input_ids": given}
        if not (found := [length for length in _read(row, index).lengths if length]):
            continue
        lengths[index] = found
        if len(first) < _MOST_TAKEN_WHOLE:
            first[index] = row
        for name, value in row.items():
            if holds_input(name, value):
                first_with.setdefault(name, index)
        chosen[index] = row
        shortest = min(chosen, key=lambda i: (max(lengths[i]) < 2, min(lengths[i])))
        wanted = {shortest, max(chosen, key=lambda i: max(lengths[i])), *first_with.values()}
        chosen = {i: each for i, each in chosen.items() if i in wanted}
    for index, row in first.items():
        if len(lengths) == len(first) or sum(len(lengths[i]) for i in chosen) < _ENOUGH_DOCUMENTS:
            chosen[index] = row
    kept = [length for index in chosen for length in lengths[index]]
    if len(kept) < 2 or max(kept) < 2:
        raise ValueError(f"examples must hold at least 2 documents, one of 2 tokens; got {kept}")
    return dict(sorted(chosen.items()))


def split(rows: Mapping[int, Columns], inputs: Collection[str]) -> list[SampleDocument]:
    """The documents, each with those of its columns that are among the model's `inputs`."""
    documents = []
    for index, row in rows.items():
        example, length = _read(row, index), len(row["input_ids"])
        real = torch.tensor(as_array(row.get("attention_mask") is None or row["attention_mask"]))
        indices = real.expand(length).nonzero()[:, 0]
        per_token = {"input_ids": torch.tensor(example.ids)}
        others = {}
        if example.label is not None:
            others["labels"] = torch.tensor(example.label)[None]
        else:
            per_token["labels"] = torch.tensor(example.labels)
        for name in [name for name in row if name in inputs and holds_input(name, row[name])]:
            if name == "position_ids" and as_array(row[name]).ndim > 1:
                per_token[name] = _tensor(row, name, index).reshape(-1, length).T[indices]
            elif name == "token_type_ids" or name not in READ_COLUMNS:
                x = torch.atleast_1d(_tensor(row, name, index))
                if len(x) == length and (x.ndim == 1 or not x.is_floating_point()):
                    per_token[name] = x[indices]
                else:
                    others[name] = x
        if others and len(example.lengths) > 1:
            raise ValueError(
                f"example {index} holds several documents, and verify cannot divide its "
                f"{', '.join(others)} among them. Give one document in each example"
            )
        for part in filter(len, torch.arange(len(indices)).split(example.lengths)):
            columns = {name: x[part] for name, x in per_token.items()}
            documents.append(SampleDocument(index, indices[part], columns, others))
    return documents


def flatten(documents: Sequence[SampleDocument]) -> Columns:
    """One row with `position_ids` and every column, as a flattening collator should give."""
    batch = {name: torch.cat(parts)[None] for name, parts in _per_token(documents).items()}
    if "position_ids" in batch:
        batch["position_ids"] = batch["position_ids"].movedim(2, 0)
    else:
        batch["position_ids"] = torch.cat([torch.arange(len(d.ids)) for d in documents])[None]
    if "labels" in batch:
        lengths = torch.tensor([len(document.ids) for document in documents])
        batch["labels"][0, lengths.cumsum(0) - lengths] = IGNORE
    return batch | _others(documents)


def pad(documents: Sequence[SampleDocument], padding: Mapping[str, int]) -> Columns:
    """One document in each row, and no `position_ids`, so that the model numbers them itself."""
    columns = _per_token(documents) | {"attention_mask": [d.ids * 0 + 1 for d in documents]}
    return _others(documents) | {
        name: pad_sequence(parts, batch_first=True, padding_value=padding.get(name, 0))
        for name, parts in columns.items()
        if name != "position_ids"
    }


def _per_token(documents: Sequence[SampleDocument]) -> dict[str, list[Tensor]]:
    """A document that lacks a column has zeros, as text has for its token types."""
    samples = {name: x for document in documents for name, x in document.per_token.items()}
    return {
        name: [d.per_token.get(name, x.new_zeros(len(d.ids), *x.shape[1:])) for d in documents]
        for name, x in samples.items()
    }


def _others(documents: Sequence[SampleDocument]) -> Columns:
    joined = {}
    for name in {name: None for document in documents for name in document.others}:
        parts = [document.others[name] for document in documents if name in document.others]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"the examples' {name} differ in shape; pass collate to join them")
        joined[name] = torch.cat(parts)
    return joined


def _read(row: Columns, index: int) -> Example:
    """Positions on several axes show no boundaries, so `Example` is not given them."""
    unread = {"label", *(["position_ids"] if as_array(row.get("position_ids")).ndim > 1 else [])}
    return Example({name: x for name, x in row.items() if name not in unread}, f"example {index}")


def _tensor(row: Columns, name: str, index: int) -> Tensor:
    if isinstance(value := row[name], Tensor):
        return value.detach().cpu()
    if (array := as_array(value)).dtype.kind not in "biuf":
        raise ValueError(f"example {index}: {name} must be an array of numbers, and not ragged")
    return torch.tensor(array.astype(np.float32) if array.dtype.kind == "f" else array)
