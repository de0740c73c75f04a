"""An example's images and videos, as a processor of transformers' returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.packing.columns import holds_input
from packattn.packing.examples import as_array

# Each has an entry for every image, video or patch along its first axis, in the tokens' order. The
# number is how many axes it has at least, so that one image may come without the first.
_AXES = {
    "pixel_values": 2,
    "pixel_values_videos": 2,
    "pixel_attention_mask": 2,
    "image_grid_thw": 2,
    "video_grid_thw": 2,
    "second_per_grid_ts": 1,
    "image_sizes": 2,
    "image_position_ids": 3,
    "image_merge_sizes": 1,
    "spatial_shapes": 2,
    "batch_num_images": 1,
}
IMAGE_COLUMNS = frozenset(_AXES)
IMAGE_INPUTS = IMAGE_COLUMNS | {"mm_token_type_ids"}
# With one of these a model knows each image's size, so the pixels may be padded to a common one.
_SIZES = "image_sizes", "pixel_attention_mask"


def has_images(row: Any) -> bool:
    return isinstance(row, Mapping) and any(_holds(row, key) for key in _AXES)


def read_images(row: Mapping[str, Any], name: str) -> dict[str, Tensor]:
    """The columns that hold something. A text row of a data set with images has none."""
    images = {key: _as_tensor(row[key], f"{name}: {key}") for key in _AXES if _holds(row, key)}
    if images.keys() == {"pixel_values"} and images["pixel_values"].shape[:-2] == (3,):
        return {"pixel_values": images["pixel_values"][None]}  # it is [channels, height, width]
    return {key: x[None] if x.ndim < _AXES[key] else x for key, x in images.items()}


def join_images(examples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    joined = {}
    for key in _AXES:
        if not (parts := {i: example[key] for i, example in enumerate(examples) if key in example}):
            continue
        shapes = {index: list(part.shape[1:]) for index, part in parts.items()}
        has_sizes = all(not examples[index].keys().isdisjoint(_SIZES) for index in parts)
        first, expected = next(iter(shapes.items()))
        for index, shape in shapes.items():
            if len(shape) != len(expected) or (shape != expected and not has_sizes):
                raise ValueError(
                    f"{key} must have one shape past its first axis, but example {first} has "
                    f"{expected} and example {index} has {shape}"
                )
        largest = [max(sizes) for sizes in zip(*shapes.values(), strict=True)]
        joined[key] = torch.cat([_padded(part, largest) for part in parts.values()])
    return joined


def cut_image(name: str, capacity: int) -> ValueError:
    return ValueError(
        f"truncating {name} to {capacity} tokens would cut off an image's tokens. Raise the "
        "capacity, or drop such examples"
    )


def _holds(row: Mapping[str, Any], key: str) -> bool:
    return key in row and holds_input(key, row[key])


def _as_tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and isinstance(value[0], Tensor):
        if len({part.shape for part in value}) == 1:
            return torch.stack(value)
        raise ValueError(f"{what} must be an array of numbers, but its parts differ in shape")
    array = as_array(value)
    array = as_array(array.tolist()) if array.dtype == object else array  # rows of an Arrow list
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} must be an array of numbers, but its parts differ in shape")
    tensor = torch.tensor(array, device="cpu")
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _padded(x: Tensor, sizes: list[int]) -> Tensor:
    missing = [size - own for size, own in zip(sizes, x.shape[1:], strict=True)]
    return F.pad(x, [n for after in reversed(missing) for n in (0, after)]) if any(missing) else x
