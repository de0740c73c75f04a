"""Positions on several axes, as Qwen2-VL gives the tokens of an image."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packattn.hf import positions
from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import batches
from packattn.hf.refusals import refuse

# With only these tensors, such a model counts along all its axes.
_TEXT_INPUTS = frozenset(
    {
        *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
        *("labels", "logits_to_keep", "token_type_ids", "mm_token_type_ids", "rope_deltas"),
        *("moe_mm_token_type_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q"),
        *("max_length_k", "shift_labels", "targets_in_document", "num_items_in_batch"),
    }
)
# These have an entry for each image or video, in the order of their tokens, and none for a row.
_GRIDS = "image_grid_thw", "video_grid_thw", "second_per_grid_ts"
_PIXELS = "pixel_values", "pixel_values_videos", "mm_encoder_outputs"


def as_if_alone(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> dict[str, Tensor] | None:
    """For a packed call: the arguments to replace, or None if no token lies on a grid."""
    if not (media := _unplaced_media(model, arguments)):
        return None
    owner = _owner_of_method(model)
    if owner is None or not _can_place(media, arguments, documents, shape):
        refuse_unplaced(model, arguments, documents, shape)
        return {"attention_mask": documents.real_tokens(*shape).long()}  # the model places each row
    if arguments.get("mm_token_type_ids") is None:
        raise refuse(model, f"{media[0]} needs mm_token_type_ids, which the processor returns")

    # The model's method places each row by itself, so each document gets a row.
    paths, ids = batches.paths_of(documents), arguments["input_ids"]
    rows = batches.padded(paths, shape, ids.device)
    lengths = torch.tensor([len(path) for path in paths], device=ids.device)
    real = torch.arange(rows.shapes[0][1], device=ids.device) < lengths[:, None]
    placed, _ = owner.get_rope_index(
        input_ids=rows.gather(ids)[0],
        mm_token_type_ids=rows.gather(arguments["mm_token_type_ids"])[0],
        attention_mask=real.long(),
        **{name: arguments[name] for name in _GRIDS if name in media},
    )
    return {"position_ids": rows.scatter([placed.movedim(0, -1)]).movedim(-1, 0)}


def refuse_unplaced(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """For a packed call whose `position_ids` packattn cannot replace."""
    media = _unplaced_media(model, arguments)
    if media and (arguments.get("position_ids") is not None or documents.several_in_a_row(*shape)):
        raise refuse(
            model,
            f"with {', '.join(media)}, its positions have several axes, which packattn cannot "
            "build for this call. Give position_ids from get_rope_index, run on each example "
            "alone, or pad the batch",
        )


def _has_axes(model: Any) -> bool:
    if any(hasattr(module, "get_rope_index") for module in (model, *model.children())):
        return True
    return any("mrope_section" in rope for rope in positions.ropes(model.config.get_text_config()))


def _unplaced_media(model: Any, arguments: Mapping[str, Any]) -> list[str]:
    """The inputs whose tokens belong on a grid, unless `position_ids` already put them there."""
    given = arguments.get("position_ids")
    if given is not None and given.ndim > 2:
        return []
    others = (name for name in arguments if name not in _TEXT_INPUTS)
    media = [name for name in others if isinstance(arguments[name], (Tensor, Mapping))]
    return media if media and _has_axes(model) else []


def _owner_of_method(model: Any) -> Any:
    """The model with the usual `get_rope_index`, which goes by token types and grids."""
    for module in (model, *model.children()):
        method = getattr(module, "get_rope_index", None)
        parameters = set(inspect.signature(method).parameters) if method else set()
        if {"mm_token_type_ids", "image_grid_thw"} <= parameters:
            return module
    return None


def _can_place(
    media: list[str],
    arguments: Mapping[str, Any],
    documents: BatchDocuments,
    shape: tuple[int, int],
) -> bool:
    if not {*media} <= {*_GRIDS, *_PIXELS} or arguments.get("input_ids") is None:
        return False
    if documents.is_tree or documents.is_split:
        return False
    if (given := arguments.get("position_ids")) is None:
        return True
    counted = documents.position_ids(*shape)  # any other positions are the user's choice
    return bool(((given.to(counted.device) == counted) | ~documents.real_tokens(*shape)).all())
