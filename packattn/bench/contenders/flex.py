"""FlexAttention with a document or tree mask. The call and the block mask's making are compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from packattn.bench.case import Case
from packattn.bench.contenders.base import (
    HeadsFirst,
    Unavailable,
    document_of_each_token,
    tree_mask,
)


class Flex(HeadsFirst):
    takes = ("documents", "trees")

    def __init__(self, case: Case, mode: str | None = None) -> None:
        super().__init__(case)
        if case.device.type != "cuda":
            raise Unavailable("its backward needs a GPU")
        self.block_mask, self.function = _compiled(mode)

    def set_up(self) -> Any:
        case = self.case
        return self.block_mask(
            mask_mod(case), None, None, case.tokens, case.tokens, device=case.device
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Any) -> Tensor:
        out: Tensor = self.function(q, k, v, block_mask=shared, enable_gqa=self.case.gqa)
        return out


def mask_mod(case: Case) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    if case.has_trees:
        sees = tree_mask(case)
        return lambda row, head, query, key: sees(query, key)
    document = document_of_each_token(case)

    def same_document(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return document[query] == document[key]

    def and_causal(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (query >= key)

    return and_causal if case.causal else same_document


@cache
def _compiled(mode: str | None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    from torch._dynamo import config
    from torch._functorch import config as autograd_config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    # Each shape gets its own kernels. Past the limit, the slow eager code would be timed instead.
    config.recompile_limit = config.accumulated_recompile_limit
    # Otherwise torch 2.11 expects a heads-first `d_out`, and the backward begins by copying it.
    autograd_config.guess_tangent_strides_as_outputs = True
    return (
        torch.compile(create_block_mask, dynamic=False),
        torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode),
    )
