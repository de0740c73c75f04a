"""`packed`: sends a model's own SDPA calls through packattn."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from packattn import api, torch_private
from packattn.layout import Boundaries, Layout, segments_of
from packattn.sdpa import checkpoints
from packattn.sdpa.function import within_documents

_SDPA = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
# A `TorchFunctionMode` sees a call of one of these, but not the attention inside it.
_OPAQUE = (F.multi_head_attention_forward, *torch_private.fused_attention_layers)


@contextmanager
def packed(layout: Boundaries, *, backend: str = "auto") -> Iterator[None]:
    """Within the block, `F.scaled_dot_product_attention` keeps the layout's documents apart.

    The model still needs `layout.position_ids()`, and labels that stop at each document's end.
    Checkpointed layers are recomputed with the same layout, wherever `backward()` is called.
    Under `torch.compile` each attention call is a graph break.

    Raises:
        RuntimeError: if the block made no such call, or used `nn.MultiheadAttention`.
    """
    api.check_backend(backend)
    if not isinstance(layout, Layout):
        layout = Layout.from_cu_seqlens(layout)
    with _RerouteMode(layout, backend) as mode:
        yield
    if not mode.rerouted:
        raise RuntimeError(
            "nothing in this packattn.packed block called "
            "torch.nn.functional.scaled_dot_product_attention, so its documents were not kept "
            "apart. Make the model call it, in this thread, or call packattn.attention"
        )


class _RerouteMode(TorchFunctionMode):
    def __init__(self, layout: Layout, backend: str) -> None:
        super().__init__()
        self.layout = layout
        self.backend = backend
        self.rerouted = False
        shape = segments_of(layout).shape
        self.tokens = None if shape is None else math.prod(shape)
        # A checkpoint around the whole block needs no help: it will enter the block again.
        self.handled = WeakSet(checkpoints.open_regions())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _SDPA:
            return self._attend(*args, **(kwargs or {}))
        if func in _OPAQUE:
            raise RuntimeError(
                "packattn.packed cannot reach the attention inside nn.MultiheadAttention. Project "
                "q, k and v with nn.Linear, and call F.scaled_dot_product_attention on them"
            )
        return func(*args, **(kwargs or {}))

    # Compiled code would skip the search for checkpoints, and be recomputed without the layout.
    @torch_private.disable_dynamo
    def _attend(self, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.layout = layout = self.layout.to(query.device)
        backend = self.backend
        for region in checkpoints.open_regions():
            if region not in self.handled:
                checkpoints.recompute_within(region, lambda: _RerouteMode(layout, backend))
                self.handled.add(region)
        if query.ndim == 4:
            self._check_tokens(query.shape[0] * query.shape[2])
        self.rerouted = True
        return within_documents(query, *args, **kwargs, cu_seqlens=layout, backend=backend)

    def _check_tokens(self, tokens: int) -> None:
        if self.tokens not in (None, tokens):
            raise ValueError(
                f"this packattn.packed block is for {self.tokens} tokens, but an attention call "
                f"in it has {tokens}. Run other inputs, such as an image encoder's, outside it"
            )
        self.tokens = tokens
