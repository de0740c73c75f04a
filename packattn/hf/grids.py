"""Positions on several axes, as Qwen2-VL gives the tokens of an image."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packattn.hf import cache, positions
from packattn.hf.batch import BatchDocuments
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
# These have an entry for each image or video. With each: its grids, and the type of its tokens.
_GRIDS = {
    "image_grid_thw": ("image_grid_thw", 1),
    "video_grid_thw": ("video_grid_thw", 2),
    "second_per_grid_ts": ("video_grid_thw", 2),
}
_PIXELS = "pixel_values", "pixel_values_videos", "mm_encoder_outputs"


def as_if_alone(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> dict[str, Tensor] | None:
    """The arguments to replace, or None if no token needs a place on a grid."""
    # A flattening collator gives positions, no mask and no cache, also for a batch of one document.
    flattened = arguments.get("position_ids") is not None and cache.find(arguments) is None
    flattened &= arguments.get("attention_mask") is None or arguments.get("seq_idx") is not None
    if not (documents.packed or flattened) or not (media := _unplaced_media(model, arguments)):
        return None
    owner = _owner_of_method(model)
    if owner is None or not _can_place(media, arguments, documents, shape):
        if not documents.packed:
            return None
        refuse_unplaced(model, arguments, documents, shape)
        return {"attention_mask": documents.real_tokens(*shape).long()}  # the model places each row
    if arguments.get("mm_token_type_ids") is None:
        raise refuse(model, f"{media[0]} needs mm_token_type_ids, which the processor returns")
    return {"position_ids": _place(model, owner, arguments, documents, shape)}


def _place(
    model: Any,
    owner: Any,
    arguments: Mapping[str, Any],
    documents: BatchDocuments,
    shape: tuple[int, int],
) -> Tensor:
    """`[axes, rows, length]`, worked out on the host, where the method's loops do not sync.

    It gets one document at a time, because HunYuan-VL's numbers the images through a whole batch.
    """
    counted = documents.position_ids(*shape)
    ids, types = (arguments[x].cpu().flatten() for x in ("input_ids", "mm_token_type_ids"))
    paths = [torch.from_numpy(path) for path in documents.paths()]
    document = torch.full_like(ids, -1)
    for number, path in enumerate(paths):
        document[path] = number
    given = {x: torch.as_tensor(arguments[x]).cpu() for x in _GRIDS if arguments.get(x) is not None}
    owners = {}
    for name, (grids, modality) in _GRIDS.items():
        if name in given:
            owners[name] = _documents_of(model, given[grids], document, types == modality)

    placed = None
    for number, path in enumerate(paths):
        if own := {x: given[x][at] for x in given if (at := owners[x] == number).any()}:
            inputs = {"input_ids": ids[path][None], "mm_token_type_ids": types[path][None]}
            axes = owner.get_rope_index(**inputs, **own)[0][:, 0]
            placed = counted.cpu().flatten().repeat(len(axes), 1) if placed is None else placed
            placed[:, path] = axes.to(placed.dtype)
    return counted if placed is None else placed.view(-1, *shape).to(counted.device)


def _documents_of(model: Any, grids: Tensor, document: Tensor, is_media: Tensor) -> Tensor:
    """For each grid. It has one run of tokens, or in some models one for each frame."""
    keys = torch.stack([document, is_media]).unique_consecutive(dim=1)
    runs: Tensor = keys[0, keys[1] == 1]
    frames = grids[:, 0]
    if len(runs) == len(grids):
        return runs
    if len(runs) == frames.sum():
        return runs[frames.cumsum(0) - frames]
    raise refuse(model, f"mm_token_type_ids has {len(runs)} runs of tokens for {len(grids)} grids")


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
