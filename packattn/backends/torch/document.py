"""One document of a call, in the `[1, heads, length, head_dim]` layout that SDPA takes."""

from typing import NamedTuple

from torch import Tensor


class Document(NamedTuple):
    segment: int
    queries: range  # of the pack's tokens
    keys: range
    q: Tensor
    k: Tensor
    v: Tensor

    def of_queries(self, x: Tensor) -> Tensor:
        return x.narrow(2, self.queries.start, len(self.queries))

    def of_keys(self, x: Tensor) -> Tensor:
        return x.narrow(2, self.keys.start, len(self.keys))
