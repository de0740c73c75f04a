"""Documents that run together, as a dense `[documents, length, heads, head_dim]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Document(NamedTuple):
    segment: int
    queries: range  # of the pack's tokens; each of them sees a key
    keys: range


class Rows:
    """Where a batch's queries, or its keys, lie in the pack: a row of `width` for each document.

    A row is padded with copies of its document's last token. No other document's data enters it,
    so no NaN can. The rows past `spans`, up to `count`, are copies of the last.
    """

    def __init__(self, spans: Sequence[range], count: int, width: int, device: torch.device):
        self.count, self.width, self._device = count, width, device
        self._slice = slice(spans[0].start, spans[-1].stop)
        self._tokens: Tensor | None = None  # of each entry; None if the rows are just that slice
        self._real: Tensor | None = None  # the entries that are not copies; None if all are real
        has_copies = sum(map(len, spans)) < count * width
        if not has_copies and self._slice.stop - self._slice.start == count * width:
            return
        bounds = [(span.start, span.stop - 1) for span in spans]
        bounds += bounds[-1:] * (count - len(spans))
        first, last = torch.tensor(bounds, device="cpu").split(1, 1)
        unclamped = first + torch.arange(width, device="cpu")
        self._tokens = self._real_tokens = self._send(torch.minimum(unclamped, last).view(-1))
        if has_copies:
            self._is_copy = unclamped > last
            self._is_copy[len(spans) :].fill_(True)
            self._real = self._send((~self._is_copy).view(-1).nonzero().view(-1))
            self._real_tokens = self._tokens.index_select(0, self._real)

    def only(self, entries: Tensor) -> Rows:
        """These entries, given on the host, of a single row that has no copies."""
        rows = Rows([range(len(entries))], 1, len(entries), self._device)
        rows._tokens = rows._real_tokens = self._send(self._slice.start + entries)
        return rows

    def tokens(self) -> Tensor:
        """`[count, width]`: the token of the pack that each entry holds."""
        tokens = self._tokens
        if tokens is None:
            tokens = torch.arange(self._slice.start, self._slice.stop, device=self._device)
        return tokens.view(self.count, self.width)

    def gather(self, x: Tensor) -> Tensor:
        """From `[tokens, ...]` to `[count, width, ...]`. It may be a view."""
        rows = x[self._slice] if self._tokens is None else x.index_select(0, self._tokens)
        return rows.view(self.count, self.width, *x.shape[1:])

    def scatter(self, x: Tensor, part: Tensor) -> None:
        """The inverse of `gather`. Copies are dropped."""
        if self._tokens is None:
            self.gather(x).copy_(part)
            return
        part = part.flatten(0, 1)
        if self._real is not None:
            part = part.index_select(0, self._real)
        x.index_copy_(0, self._real_tokens, part.to(x.dtype))

    def fill_copies(self, part: Tensor, value: float) -> Tensor:
        """`part`, which is `[count, width, heads]`, with `value` in every copy."""
        if self._real is None:
            return part
        return part.masked_fill(self._send(self._is_copy)[..., None], value)

    def _send(self, x: Tensor) -> Tensor:
        """CUDA stages pageable memory before it returns, so it need not wait for the stream."""
        return x.to(self._device, non_blocking=self._device.type == "cuda")


class Batch(NamedTuple):
    documents: Sequence[Document]
    queries: Rows
    keys: Rows
    # For a block of a tree, which has one row: each query's position from the first key's, on
    # the host. Any other batch aligns bottom-right.
    positions: Tensor | None = None

    def segments(self) -> list[int]:
        """The segment of each row."""
        segments = [document.segment for document in self.documents]
        return segments + segments[-1:] * (self.queries.count - len(segments))
