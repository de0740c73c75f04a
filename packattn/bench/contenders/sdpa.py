"""Three ways to keep documents apart with torch's `scaled_dot_product_attention`."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender, HeadsFirst, document_of_each_token, tree_mask


class _Sdpa(Contender):
    """Never on cuDNN, which torch prefers on sm_90, and which builds a graph for each length.

    On a GPU each contender has its own process, so cuDNN is switched off once, not in each call.
    """

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        if case.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)


class Padded(_Sdpa):
    """A row for each document, padded on the right to the longest.

    A causal query never sees that padding, so no mask is passed and the flash kernel can run.
    """

    def set_up(self) -> Tensor | None:
        return None if self.case.causal else self._real_tokens()[:, None, None, :]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Tensor | None) -> Tensor:
        return scaled_dot_product_attention(
            q, k, v, shared, is_causal=self.case.causal, enable_gqa=self.case.gqa
        )

    def arrange(self, x: Tensor) -> Tensor:
        rows = x.new_zeros(*self._real.shape, *x.shape[1:])
        rows[self._real] = x
        return rows.transpose(1, 2)

    def restore(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)[self._real]

    def pairs(self) -> int:
        return len(self.case.lengths) * self.case.pairs_in(max(self.case.lengths))

    def extra_bytes(self) -> int:
        growth = len(self.case.lengths) * max(self.case.lengths) / self.case.tokens
        return int(self.case.backward_cost.bytes * (growth - 1))

    @cached_property
    def _real(self) -> Tensor:
        return self._real_tokens()

    def _real_tokens(self) -> Tensor:
        lengths = torch.tensor(self.case.lengths, device=self.case.device)
        return torch.arange(max(self.case.lengths), device=lengths.device) < lengths[:, None]


class DenseMask(_Sdpa, HeadsFirst):
    """One row with a tokens-by-tokens mask, made additive once so that no layer converts it."""

    takes = ("documents", "trees")

    def set_up(self) -> Tensor:
        visible = self._visible()
        mask = torch.full_like(visible, -torch.inf, dtype=self.case.dtype)
        return mask.masked_fill_(visible, 0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Tensor) -> Tensor:
        if self.case.gqa and q.is_cuda:
            # Given a mask and GQA, torch may fall back to code that stores every score.
            group = self.case.heads // self.case.kv_heads
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return scaled_dot_product_attention(q, k, v, shared, enable_gqa=q.shape[1] != k.shape[1])

    def pairs(self) -> int:
        return self.case.tokens**2

    def extra_bytes(self) -> int:
        return self.case.tokens**2 * (self.case.dtype.itemsize + 1)

    def _visible(self) -> Tensor:
        if self.case.has_trees:
            token = torch.arange(self.case.tokens, device=self.case.device)
            return tree_mask(self.case)(token[:, None], token)
        document = document_of_each_token(self.case)
        visible = document[:, None] == document
        return visible.tril_() if self.case.causal else visible


class Loop(_Sdpa):
    """A call for each document. By `split`: each slice's backward would allocate a whole pack."""

    def set_up(self) -> list[int]:
        return list(self.case.lengths)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: list[int]) -> Tensor:
        options: dict[str, Any] = {"is_causal": self.case.causal, "enable_gqa": self.case.gqa}
        outs = [
            scaled_dot_product_attention(*(x.transpose(1, 2) for x in document), **options)
            for document in zip(*(x.split(shared, 1) for x in (q, k, v)), strict=True)
        ]
        return torch.cat([out.transpose(1, 2) for out in outs], 1)

    def arrange(self, x: Tensor) -> Tensor:
        return x[None]

    def restore(self, x: Tensor) -> Tensor:
        return x[0]
