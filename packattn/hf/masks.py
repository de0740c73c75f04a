"""The mask function. In place of a mask, it gives each layer the documents and the window."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from transformers import masking_utils

from packattn import torch_private
from packattn.hf import batch, cache, callers, heads, model_call, quirks, spans
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import layers
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import UNSEEN_CALL, NotATensor, refuse
from packattn.hf.transformers_private import read_mask_function


@dataclass(eq=False)
class PackedMask(NotATensor):
    """Passed to the layers in place of a mask tensor. A model that uses it as one is refused."""

    model_name: str = field()  # without this, the base class's value would be a default
    batch_shape: tuple[int, int]
    documents: BatchDocuments
    causal: bool
    window: int | None  # how many keys a query sees on each side of itself
    deterministic: bool | None  # the user's keyword, if there was one

    # As for a prepared mask, which an inner model passes on unchanged.
    ndim = 4
    reason = "it works on the attention mask itself, outside the attention interface"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """An inner model that asks for a mask again, as PaliGemma's does, first reads this."""
        rows, length = self.batch_shape
        return rows, 1, length, length


@model_call.never_compiled
def make_mask(**request: Any) -> Any:
    if isinstance(request.get("attention_mask"), PackedMask):
        return request["attention_mask"]
    call = model_call.current()
    if call is not None:
        model_call.reopen_for_recomputation(call)
    elif (call := _call_of_forward()) is None and torch_private.in_backward():
        raise refuse("The model", UNSEEN_CALL)  # attention would take it for a checkpointed layer
    if call is None or call.documents is None or not call.covers(request.get("config")):
        # Decoding from a cache, or an image or audio tower. "sdpa"'s mask is right for those.
        return _dense_mask(request)
    if not call.documents.packed and layers.mixers_of(call.model).include_attention:
        return _dense_mask(request)

    assert call.shape is not None
    rows, length = call.shape
    if (request["batch_size"], request["q_length"], request["kv_length"]) != (rows, length, length):
        raise refuse(call.model, "it attends over other tokens than those it was given")
    pattern = read_mask_function(request["mask_function"])
    if pattern.overlay is not None:
        raise refuse(call.model, f"it lays a mask over attention ({pattern.overlay})")
    if call.shares_prefixes and not pattern.causal:
        raise refuse(call.model, "its mask is not causal, so auto_pack needs share_prefixes=False")
    if pattern.chunk_size is not None and call.documents.whole_length(length) > pattern.chunk_size:
        raise refuse(
            call.model, f"it attends in chunks, so rows must be at most {pattern.chunk_size} long"
        )
    documents = call.documents
    if pattern.block_ids is not None:
        longest = (pattern.window or 0) + 1 if pattern.window_spares_blocks else None
        try:
            documents = spans.as_trees(documents, pattern.block_ids.expand(rows, length), longest)
        except spans.NoTree as error:
            if documents.packed:
                raise refuse(call.model, str(error)) from None
            call.documents = None  # from here on, as when decoding
            return _dense_mask(request)
    return PackedMask(
        model_name=type(call.model).__name__,
        batch_shape=call.shape,
        documents=documents,
        causal=pattern.causal,
        window=pattern.window,
        deterministic=call.deterministic,
    )


def _dense_mask(request: dict[str, Any]) -> Any:
    return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})


def _call_of_forward() -> ModelCall | None:
    """For `model.forward(...)`, as sentence-transformers calls it, on an ordinary padded batch.

    The model has already placed its tokens, so it is too late for a packed one.
    """
    running = list(callers.models())
    if not running or any(batch.gives_boundaries(arguments) for _, arguments in running):
        return None
    model, arguments = running[0]
    mask = arguments.get("attention_mask")
    if mask is None or batch.is_prepared_mask(mask) or cache.supplies_keys(arguments):
        return None
    quirks.refuse_cross_attention(model, arguments)
    quirks.check_layers(model)
    shape = mask.shape[0], mask.shape[1]
    documents = batch.find_documents(arguments, shape, mask.device)
    if documents.packed or heads.pools_padding(model, documents, shape):
        return None
    return ModelCall(model, outer=None, shape=shape, documents=documents)
