"""The positions of a packed batch, and what models compute from them or from a row's length."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from packattn.hf import cache
from packattn.hf.batch import BatchDocuments, parameter_names
from packattn.hf.mixers import layers
from packattn.hf.refusals import refuse

_TEXT_MODELS = "text_model", "model", "roberta"  # where composite models keep theirs
_IGNORE_POSITIONS = frozenset({"csm_depth_decoder_model"})


class RopeLimit(NamedTuple):
    """A RoPE whose frequencies change once a batch has a position of `limit` or more."""

    kind: str
    limit: int
    two_sets: bool  # or else they go on changing with the last position


def check_can_restart(model: Any) -> None:
    if layers.mixers_of(model).are_all:
        return
    if "position_ids" not in parameter_names(model.__class__):
        raise refuse(model, "it takes no position_ids, so positions cannot restart")
    if model.config.model_type in _IGNORE_POSITIONS:
        raise refuse(model, "it ignores position_ids, so positions cannot restart")


def check_packed(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    check_can_restart(model)
    config = model.config.get_text_config()
    length = documents.whole_length(shape[1])
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        raise refuse(  # Llama 4
            model,
            "it scales queries by their place in the row, not in the document. Keep rows under "
            f"{config.floor_scale} tokens",
        )
    _warn_if_rope_goes_by_the_longest(model, documents, shape)


def as_if_alone(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> dict[str, Tensor]:
    """The `position_ids` to replace, so that each document gets those that it would get alone."""
    changes: dict[str, Tensor] = {}
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if documents.packed and positions is None:
        positions = changes["position_ids"] = documents.position_ids(*shape)

    # A flattening collator gives no mask and no cache, also for a batch of one document.
    collated = documents.packed or (mask is None and cache.find(arguments) is None)
    if collated and positions is not None and (first := first_position(model)):
        # Collators count from 0. Positions that already count from `first` are left as they are.
        second_tokens = documents.position_ids(*shape).to(positions.device) == 1
        from_zero = (second_tokens & (positions == 1)).any() | (positions == 0).all()
        changes["position_ids"] = positions + from_zero * first
    return changes


def first_position(model: Any) -> int:
    """The position id of a document's first token. RoBERTa's family starts after the padding id."""
    base: Any = getattr(model, "base_model", model)
    for name, child in base.named_children():
        if hasattr(child, "create_position_ids_from_inputs_embeds"):
            return int(child.padding_idx) + 1
        if name in _TEXT_MODELS and (first := first_position(child)):
            return first
    return 0


def _warn_if_rope_goes_by_the_longest(
    model: Any, documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """These choose frequencies from the batch's last position. Only a row that long is read."""
    config, layout = model.config.get_text_config(), documents.whole_layout
    for kind, limit, two_sets in rope_limits(config):
        if documents.whole_length(shape[1]) <= limit:
            continue
        positions = layout.position_ids() if documents.is_split else documents.position_ids(*shape)
        if (longest := int(positions.max()) + 1) <= limit:
            continue
        shortest = int(layout.lengths[layout.lengths > 0].min())
        if documents.is_split or shortest <= (limit if two_sets else longest - 1):
            warnings.warn(
                f"{type(model).__name__} chooses its {kind} RoPE frequencies from the longest "
                f"document in the batch, which is over {limit} tokens, so the others do not get "
                "those that they would get alone. Give such documents a batch of their own",
                stacklevel=2,
            )


def rope_limits(config: Any) -> Iterator[RopeLimit]:
    for rope in ropes(config):
        kind = str(rope.get("rope_type"))
        # PhiMoE also has two scales, whatever its kind of RoPE.
        if kind == "longrope" or (kind != "default" and "long_mscale" in rope):
            yield RopeLimit(kind, rope["original_max_position_embeddings"], True)
        elif "dynamic" in kind:
            yield RopeLimit(kind, config.max_position_embeddings, False)


def ropes(config: Any) -> Iterator[Mapping[str, Any]]:
    """The RoPE parameters: one set, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return (x for x in (parameters, *parameters.values()) if isinstance(x, Mapping))
