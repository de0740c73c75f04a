"""Whether an inner model's documents are those of the model that called it.

transformers' heads pass their batch on, though not every part of it. A user's head may instead give
the backbone boundaries that the outer call never showed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packattn.hf import batch, cache, heads
from packattn.hf.batch import ModelArguments
from packattn.hf.model_call import ModelCall

_EXPLICIT = frozenset({"layout", "cu_seq_lens_q"})
_BOUNDARIES = _EXPLICIT | {"seq_idx", "position_ids", "attention_mask"}


def boundaries_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name in _BOUNDARIES if (x := arguments.get(name)) is not None}


def has_own_boundaries(outer: ModelCall, arguments: ModelArguments) -> bool:
    """For an inner call. It syncs only if a user's head has made or changed some boundaries."""
    if not heads.has_own_forward(outer.model) or outer.documents is None:
        return False
    given = boundaries_in(arguments)
    new = {name for name, x in given.items() if x is not outer.boundaries.get(name)}
    if not new or batch.is_prepared_mask(given.get("attention_mask")):
        return False
    if given.keys() & _EXPLICIT:
        return bool(new & _EXPLICIT)
    if outer.documents.is_tree or outer.documents.is_split:  # only a layout shows these
        return False
    positions = given.get("position_ids")
    # A model's own positions may stall or jump inside a document, as at an image.
    if positions is not None and (positions.ndim > 2 or not (positions[..., 1:] == 0).any()):
        del given["position_ids"]
        new.discard("position_ids")
    tokens = arguments.tokens
    assert tokens is not None
    if not new or cache.supplies_keys(arguments):
        return False
    return batch.find_documents(given, (len(tokens), tokens.shape[1]), tokens.device).packed
