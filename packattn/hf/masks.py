"""The mask function. It builds no mask: it tells each layer the layout, and the pattern within it.

transformers describes a mask as nested closures. They are read, not sampled, so an overlay cannot
go unnoticed, and one that is not known here is refused.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from packattn.hf.boundaries import Documents
from packattn.hf.hooks import eager, running
from packattn.hf.refusals import UnsupportedError, refuse
from packattn.parallel import SplitLayout

_MISUSE = "it works on the attention mask itself, outside the attention interface"


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """A refusal that `hasattr` takes for a no."""


@dataclass(eq=False)
class PackedMask:
    """Stands where a mask would. A model that tries to use it as one is refused."""

    model: str
    shape_of_batch: tuple[int, ...]
    documents: Documents
    causal: bool = False
    reach: int = -1  # how far a query sees to either side; -1 is without limit

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(*refuse(vars(self).get("model", "The model"), _MISUSE).args)

    def _misused(self, *_: object) -> NoReturn:
        raise refuse(self.model, _MISUSE)

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = _misused
    __and__ = __rand__ = __or__ = __ror__ = __lt__ = __gt__ = _misused

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._misused()

    # A prepared mask has four dimensions, and an inner model hands one on as it is.
    ndim = 4


@eager
def make_mask(**request: Any) -> Any:
    if isinstance(request.get("attention_mask"), PackedMask):
        return request["attention_mask"]
    forward = running.forward
    if forward is None or forward.documents is None or not forward.covers(request.get("config")):
        # Generation from a cache, or a tower. The same mask as for "sdpa" is right for those.
        return masking_utils.sdpa_mask(**request | {"allow_is_causal_skip": False})

    assert forward.shape is not None
    rows, length = forward.shape
    if (request["batch_size"], request["q_length"], request["kv_length"]) != (rows, length, length):
        raise refuse(forward.model, "it attends over other tokens than those it was given")
    mask = PackedMask(type(forward.model).__name__, forward.shape, forward.documents)
    layout = forward.documents.layout
    _read(
        request["mask_function"],
        mask,
        sum(layout.sizes) if isinstance(layout, SplitLayout) else length,
    )
    return mask


def _read(function: Any, mask: PackedMask, length: int) -> None:
    """Narrow `mask` to what `function` allows."""
    name = getattr(function, "__qualname__", repr(function)).split(".")[0]
    if getattr(function, "__module__", None) != masking_utils.__name__:
        raise refuse(mask.model, f"it lays a mask of its own over attention ({name})")
    held = inspect.getclosurevars(function).nonlocals
    if name == "and_masks":
        for part in held["mask_functions"]:
            _read(part, mask, length)
    elif name == "or_masks":
        parts = [part for part in held["mask_functions"] if not _adds_nothing(part)]
        if len(parts) != 1:
            raise refuse(mask.model, "it lays a mask over attention, as for the tokens of an image")
        _read(parts[0], mask, length)
    elif name == "remap_positions_for_packed_sequence":
        _read(held["mask_function"], mask, length)
    elif name == "causal_mask_function":
        mask.causal = True
    elif name == "sliding_window_overlay":
        mask.reach, mask.causal = held["sliding_window"] - 1, True
    elif name == "sliding_window_bidirectional_overlay":
        mask.reach = held["sliding_window"]
    elif name == "chunked_overlay":
        if length > held["chunk_size"]:
            raise refuse(
                mask.model,
                f"it attends in chunks, so rows must be at most {held['chunk_size']} long",
            )
    elif name not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
        raise refuse(mask.model, f"it lays a mask over attention ({name})")


def _adds_nothing(function: Any) -> bool:
    """Multimodal models add an overlay for images even to a batch that has none."""
    if not getattr(function, "__qualname__", "").startswith("blockwise_overlay."):
        return False
    return bool((inspect.getclosurevars(function).nonlocals["block_sequence_ids"] < 0).all())
