"""The documents under test, and each batch that is made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packattn.model_check.batch import LocatedBatch
from packattn.model_check.examples import Columns, choose, flatten, pad, split
from packattn.model_check.interface import SHIFTED_TARGETS, TARGETS, ModelInterface
from packattn.packing.examples import IGNORE, as_array

Collate = Callable[[list[Any]], Mapping[str, Any]]


class Sample:
    """The user's examples, or else random documents of these lengths."""

    def __init__(
        self,
        interface: ModelInterface,
        examples: Iterable[Any] | None,
        lengths: Sequence[int],
        collate: Collate | None,
    ) -> None:
        self._interface, self._collate = interface, collate
        self._generator = torch.Generator().manual_seed(0)
        self._ids = _ordinary_ids(interface)
        self.is_random = examples is None
        if examples is None:
            self.rows = {i: {"input_ids": self._draw(n).tolist()} for i, n in enumerate(lengths)}
        else:
            self.rows = choose(examples)
        self.documents = split(self.rows, interface.inputs)
        self._other_ids = [self._others_for(document.ids) for document in self.documents]
        self.lengths = [len(document.ids) for document in self.documents]
        self.longest = self.lengths.index(max(self.lengths))
        self.batch = self.collated(self.rows)

    def collated(self, rows: Mapping[int, Columns]) -> LocatedBatch:
        documents = split(rows, self._interface.inputs)
        if self._collate is None:
            columns = flatten(documents)
        else:
            try:
                columns = dict(self._collate([dict(row) for row in rows.values()]))
            except ValueError as error:
                error.args = (f"collate refused examples {list(rows)} as one batch: {error}",)
                raise
        if "input_ids" not in columns and self._interface.ids_name not in columns:
            raise ValueError(f"collate must return input_ids, got {list(columns)}")
        if "input_ids" not in columns:
            columns["input_ids"] = columns.pop(self._interface.ids_name)
        return LocatedBatch(columns, [document.ids for document in documents], packed=True)

    def altered(self, starts: Mapping[int, int]) -> LocatedBatch:
        """The batch, with other tokens in these documents from these positions on."""
        rows = dict(self.rows)
        for index, start in starts.items():
            document = self.documents[index]
            given = rows[document.example]["input_ids"]
            ids = torch.tensor(as_array(given)).long()
            ids[document.indices[start:]] = self._other_ids[index][start:]
            rows[document.example] = rows[document.example] | {"input_ids": _like(given, ids)}
        return self.collated(rows)

    def alone(self, index: int) -> LocatedBatch:
        """The collator has no part in it, unless the model needs something that it makes."""
        document = self.documents[index]
        columns = pad([document], {})
        needed = self._interface.required & self.batch.columns.keys() - columns.keys()
        if self._collate is None or not needed - set(TARGETS):
            return LocatedBatch(columns, [document.ids], packed=False)
        row = self.rows[document.example]
        if len(row["input_ids"]) != len(document.ids):
            row = {name: x.tolist() for name, x in document.per_token.items()}
        batch = self.collated({document.example: row})
        batch.packed = False
        return batch

    def padded(self, ignore_index: int) -> Iterator[LocatedBatch]:
        """One document in each row, with its packed targets, for each of two pad ids."""
        grid = self.batch.segment_ids.shape
        targets = {name: self.batch.columns[name] for name in self.batch.columns.keys() & TARGETS}
        per_token = {name: x for name, x in targets.items() if x.shape[:2] == grid}
        documents = [
            each._replace(per_token=each.per_token | {name: x[at] for name, x in per_token.items()})
            for each, at in zip(self.documents, self.batch.places, strict=True)
        ]
        padding = dict.fromkeys(SHIFTED_TARGETS, ignore_index) | {"labels": IGNORE}
        others = {name: x for name, x in targets.items() if name not in per_token}
        for pad_id in self._ids[[0, -1]].tolist():
            columns = pad(documents, padding | {"input_ids": pad_id}) | others
            yield LocatedBatch(columns, [document.ids for document in documents], packed=False)

    def _draw(self, length: int) -> Tensor:
        return self._ids[torch.randint(len(self._ids), (length,), generator=self._generator)]

    def _others_for(self, ids: Tensor) -> Tensor:
        """Differs at every token but the special ones, which may mark the place of an image."""
        special = torch.isin(ids, self._interface.special_ids)
        unknown = ids[~special & ((ids < 0) | (ids >= self._interface.vocabulary))]
        if len(unknown):
            raise ValueError(
                f"the examples have the id {int(unknown[0])}, and the model's vocabulary has "
                f"{self._interface.vocabulary}. Tokenise them with the model's own tokenizer"
            )
        others = ids.clone()
        while (same := (others == ids) & ~special).any():
            others[same] = self._draw(int(same.sum()))
        return others


def _ordinary_ids(interface: ModelInterface) -> Tensor:
    """Neither the lowest nor the highest, where vocabularies keep their special tokens."""
    ids: Tensor = torch.arange(max(interface.vocabulary // 2, 2)) + interface.vocabulary // 8
    ordinary = ids[~torch.isin(ids, interface.special_ids)]
    return ordinary if len(ordinary) > 1 else ids


def _like(given: Any, ids: Tensor) -> Any:
    if isinstance(given, Tensor):
        return ids.to(given)
    return ids.numpy().astype(given.dtype) if isinstance(given, np.ndarray) else ids.tolist()
