"""The mask function. In place of a mask, it gives each layer the documents and the window."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from transformers import masking_utils

from packattn.hf import model_call
from packattn.hf.batch import BatchDocuments
from packattn.hf.refusals import UnsupportedError, refuse
from packattn.hf.transformers_private import read_mask_function
from packattn.parallel import SplitLayout

_MISUSE = "it works on the attention mask itself, outside the attention interface"


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """A refusal that is also an `AttributeError`, so that `hasattr` returns False."""


@dataclass(eq=False)
class PackedMask:
    """Passed to the layers in place of a mask tensor. A model that uses it as one is refused."""

    model_name: str
    batch_shape: tuple[int, int]
    documents: BatchDocuments
    causal: bool
    window: int | None  # how many keys a query sees on each side of itself

    # As for a prepared mask, which an inner model passes on unchanged.
    ndim = 4

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(*refuse(vars(self).get("model_name", "The model"), _MISUSE).args)

    def _misused(self, *_: object) -> NoReturn:
        raise refuse(self.model_name, _MISUSE)

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = _misused
    __and__ = __rand__ = __or__ = __ror__ = __lt__ = __gt__ = _misused

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for value in given if isinstance(value, (list, tuple)) for x in value]
        names = (value.model_name for value in given if isinstance(value, cls))
        raise refuse(next(names, "The model"), _MISUSE)


@model_call.never_compiled
def make_mask(**request: Any) -> Any:
    if isinstance(request.get("attention_mask"), PackedMask):
        return request["attention_mask"]
    call = model_call.current()
    if call is None or call.documents is None or not call.covers(request.get("config")):
        # Decoding from a cache, or an image or audio tower. "sdpa"'s mask is right for those.
        return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})

    assert call.shape is not None
    rows, length = call.shape
    if (request["batch_size"], request["q_length"], request["kv_length"]) != (rows, length, length):
        raise refuse(call.model, "it attends over other tokens than those it was given")
    pattern, layout = read_mask_function(request["mask_function"]), call.documents.layout
    if pattern.overlay is not None:
        raise refuse(call.model, f"it lays a mask over attention ({pattern.overlay})")
    whole_length = sum(layout.sizes) if isinstance(layout, SplitLayout) else length
    if pattern.chunk_size is not None and whole_length > pattern.chunk_size:
        raise refuse(
            call.model, f"it attends in chunks, so rows must be at most {pattern.chunk_size} long"
        )
    return PackedMask(
        model_name=type(call.model).__name__,
        batch_shape=call.shape,
        documents=call.documents,
        causal=pattern.causal,
        window=pattern.window,
    )
