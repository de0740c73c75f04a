"""`packed`: sends a model's own SDPA calls through packattn.

Dynamo traces the mode, so a compiled graph holds packattn's op in place of SDPA, with the layout
as an input. What has to happen at every call, and not once for each trace, is in `_note_call`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from packattn import api, ops, torch_private
from packattn.layout import Boundaries, Layout, segments_of, with_offsets
from packattn.sdpa import bypasses, checkpoints
from packattn.sdpa.block import Block, open_blocks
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

    The model must still restart its positions, with `layout.position_ids()`, and mix tokens
    nowhere but in attention. Labels must stop at each document's end.

    Checkpointed layers are recomputed with the same layout, wherever `backward()` is called. A
    model that is called in the block compiles with `fullgraph=True`.

    Raises:
        RuntimeError: if the block made no such call, or if other attention mixed its documents.
    """
    if torch.compiler.is_dynamo_compiling():
        torch_private.graph_break("enter packattn.packed outside the compiled function")
    block = _begin(layout, backend)
    try:
        with _RerouteMode(block):
            yield
    finally:
        _end(block)
    _check(block)


@torch_private.disable_dynamo
def _begin(layout: Boundaries, backend: str) -> Block:
    api.check_backend(backend)
    block = Block(layout if isinstance(layout, Layout) else Layout.from_cu_seqlens(layout), backend)
    # Dynamo would compile it for each op that runs between two graphs.
    torch_private.skip_frame(_RerouteMode.__torch_function__)
    bypasses.watch()
    open_blocks.append(block)
    return block


@torch_private.disable_dynamo
def _end(block: Block) -> None:
    open_blocks.remove(block)


_check = torch_private.disable_dynamo(Block.check)


class _RerouteMode(TorchFunctionMode):
    @torch_private.disable_dynamo
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        # A checkpoint around the whole block needs no help: it will enter the block again.
        block.regions.update(checkpoints.open_regions())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SDPA:
            return self._attend(*args, **kwargs)
        if func in _OPAQUE:
            raise RuntimeError(
                "packattn.packed cannot reach the attention inside nn.MultiheadAttention. Project "
                "q, k and v with nn.Linear, and call F.scaled_dot_product_attention on them"
            )
        if not torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is Tensor.unflatten:  # under a mode, Dynamo fails on this method's `super()`
            func = torch.unflatten
        elif isinstance(func, torch_private.HigherOrderOperator):
            if func.__name__ == "invoke_subgraph":  # it cannot close over the mode, so inline it
                return torch_private.traced_within(args[0], self)(*args[1:], **kwargs)
            # A mode is off while it handles a call, which here is a whole checkpoint or branch.
            bodies = (1, 2) if func is torch.ops.higher_order.cond else (0,)
            args = tuple(
                torch_private.traced_within(arg, self) if i in bodies and callable(arg) else arg
                for i, arg in enumerate(args)
            )
        return bypasses.trace(func, args, kwargs)

    def _attend(self, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block, layout = self.block, self.block.layout
        if query.ndim == 4:  # any other is refused below
            rows, length = query.shape[0], query.shape[2]
            if torch.compiler.is_dynamo_compiling():
                offsets = segments_of(layout).cu_seqlens
                offsets = torch.ops.packattn.note_call(offsets, block.handle, rows, length)
                layout = with_offsets(layout, offsets)
            else:
                _note_call(block, rows, length)
                layout = block.layout_on(query.device)
        return within_documents(query, *args, **kwargs, cu_seqlens=layout, backend=block.backend)


@torch_private.disable_dynamo
def _note_call(block: Block, rows: int, length: int) -> None:
    for region in checkpoints.open_regions():
        if region not in block.regions:
            checkpoints.recompute_within(region, lambda: _RerouteMode(block))
            block.regions.add(region)
    block.note_rerouted(rows, length)


def _note_call_in_graph(offsets: Tensor, handle: Tensor, rows: int, length: int) -> Tensor:
    """Attention reads the copy of `offsets`, which keeps the compiler from removing the op."""
    if (block := Block.find(handle)) is not None:  # a graph's own recomputation may outlive it
        _note_call(block, rows, length)
    return offsets.clone()


ops.register(
    "note_call",
    "(Tensor offsets, Tensor handle, SymInt rows, SymInt length) -> Tensor",
    _note_call_in_graph,
    lambda offsets, *_: torch.empty_like(offsets),
    torch.Tag.cudagraph_unsafe,
)
