"""A batch that knows where its documents lie, so it can pick one out of any tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from packattn.layout import Layout
from packattn.model_check.examples import Columns


class LocatedBatch:
    """`packed` is false for a reference: one document alone, or one in each row."""

    def __init__(self, columns: Columns, documents: Sequence[Tensor], *, packed: bool) -> None:
        self.columns, self.packed = columns, packed
        grid = torch.atleast_2d(columns["input_ids"]).cpu()
        in_order = range(len(documents))
        if not packed:
            self.places = [(row, slice(0, len(ids))) for row, ids in enumerate(documents)]
        else:  # out of order, a document could be found inside a longer one that starts with it
            self.places = _locate(grid, documents, in_order) or _locate(
                grid, documents, sorted(in_order, key=lambda index: -len(documents[index]))
            )
        if not self.places:
            raise ValueError("collate must put each document whole in one row of input_ids")
        self.segment_ids = torch.zeros(grid.shape, dtype=torch.int64)  # 0 in padding
        for index, place in enumerate(self.places):
            self.segment_ids[place] = index + 1

    def layout(self) -> Layout:
        """The collator's boundaries if it gives any, so that they are tested too."""
        if isinstance(given := self.columns.get("layout"), Layout):
            return given
        if (offsets := self.columns.get("cu_seq_lens_q")) is not None:
            return Layout.from_cu_seqlens(offsets)
        return Layout.from_segment_ids(self.segment_ids)

    def by_token(self, x: Tensor) -> Tensor | None:
        """`x` as `[rows, length, ...]`, or None if it has no entry for each token."""
        rows, length = self.segment_ids.shape
        if x.shape[:2] == (rows, length):
            return x
        if x.shape[:1] == (rows * length,):
            return torch.unflatten(x, 0, (rows, length))
        if x.shape[:1] == (rows,) and x.shape[1:].count(length) == 1:
            return x.movedim(x.shape[1:].index(length) + 1, 1)
        if x.shape[:1] == (length,) or x.shape[:2] == (1, length):  # positions that all rows share
            shared = x if len(x) == length else x[0]
            return shared.expand(rows, *shared.shape)
        return None

    def is_by_document(self, x: Tensor) -> bool:
        """With as many rows as documents, an entry for each row would look the same."""
        count, rows = len(self.places), [row for row, _ in self.places]
        unambiguous = len(self.segment_ids) != count or rows == list(range(count))
        return x.shape[:1] == (count,) and unambiguous


def thin(x: Tensor, most: int) -> Tensor:
    """At most that many of its features, evenly spaced, so that copies of logits stay small."""
    return x[..., :: -(-x.shape[-1] // most) or 1]


def _locate(
    grid: Tensor, documents: Sequence[Tensor], order: Iterable[int]
) -> list[tuple[int, slice]]:
    """Each document takes the first match that is still free. Empty if one finds none."""
    free, places = grid.long().clone(), {}
    for index in order:
        ids = documents[index]
        starts = (free == ids[0]).nonzero().tolist()
        candidates = ((row, slice(start, start + len(ids))) for row, start in starts)
        if (place := next((at for at in candidates if free[at].equal(ids)), None)) is None:
            return []
        places[index], free[place] = place, -1
    return [places[index] for index in sorted(places)]
