"""When a KV cache may be used. A cache holds one document a row.

A packed batch may fill an empty dynamic cache, because `use_cache` is on by default. It may not
attend over a cache, and nothing may continue from the cache that it filled.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import Cache

from packattn.hf import batch
from packattn.hf.mixers import layers
from packattn.hf.refusals import refuse

_PACKED = "_holds_packed_documents"  # set on the cache, so that a copy has it too
_STATES = "cache", "cache_params", "state"
_REASON = "packed documents cannot continue from a cache, or fill a static one"


def find(arguments: Mapping[str, Any]) -> Any:
    """By type, since the argument's name differs among versions of transformers."""
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def is_given(model: Any, arguments: Mapping[str, Any]) -> bool:
    return find(arguments) is not None or has_recurrent_state(model, arguments)


def has_recurrent_state(model: Any, arguments: Mapping[str, Any]) -> bool:
    """For a model with no attention. Its state may have no length, and need not be a `Cache`."""
    has_state = any(arguments.get(name) is not None for name in _STATES)
    return has_state and layers.mixers_of(model).are_all


def supplies_keys(arguments: Mapping[str, Any]) -> bool:
    """Whether attention sees more keys than this call's own: the cache is filled, or static."""
    cache = find(arguments)
    return cache is not None and bool(cache.is_compileable or _is_filled(cache))


def refuse_packed(model: Any, arguments: Mapping[str, Any], length: int) -> None:
    """For a call in which the cache supplies keys."""
    refuse_continuing_packed(model, arguments)
    if batch.gives_boundaries(arguments) or (
        length > 1 and _has_several_documents(arguments, length)
    ):
        raise refuse(model, _REASON)


def refuse_continuing_packed(model: Any, arguments: Mapping[str, Any]) -> None:
    cache = find(arguments)
    if getattr(cache, _PACKED, False) and _is_filled(cache):
        raise refuse(
            model,
            f"{_REASON}, and a packed batch filled this one. Under auto_pack, fill it with "
            "use_cache=True and without gradients",
        )


def mark_packed(output: Any) -> None:
    """Marks the cache in the output of a packed call, if there is one."""
    if isinstance(output, (dict, tuple)):
        for value in output.values() if isinstance(output, dict) else output:
            if isinstance(value, Cache):
                setattr(value, _PACKED, True)


def _is_filled(cache: Any) -> bool:
    """`get_seq_length` reads the first layer. In a hybrid model that one may keep no length."""
    parts = getattr(cache, "layers", None) or [cache]
    return any(part.get_seq_length() > 0 for part in parts if hasattr(part, "get_seq_length"))


def _has_several_documents(arguments: Mapping[str, Any], length: int) -> bool:
    if not batch.is_prepared_mask(arguments.get("attention_mask")):
        return batch.shows_several_documents(arguments, length)
    if (positions := batch.text_positions(arguments)) is None:
        return False
    # Padding is unknown here. Only a second document makes positions rise, break, and rise.
    rises = positions.diff() == 1
    breaks = (rises.cumsum(-1) > 0) & ~rises
    return bool((breaks[:, :-1] & rises[:, 1:]).any())
