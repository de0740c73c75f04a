"""Tiny image-text models, and examples in the form that their processors give."""

import inspect
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from packattn.packing import Collator
from tests.hf import judge, tiny

TYPES = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
NO_IMAGES = "Not checked: does not run tiny with images"
FIRST_SPECIAL = 110  # the ids of text are below it
IMAGE = FIRST_SPECIAL
_IMAGE_ID = re.compile("image_token_(id|index)")
_SPECIAL_ID = re.compile("(image|video|vision|audio|boi|eoi).*_(token_id|token_index)")
_SIZES = {
    "mm_tokens_per_image": 4,
    "deepstack_visual_indexes": [0],
    "image_grid_pinpoints": [[56, 56]],
    "projector_patch_to_query_dict": {16: 4},
    "alignment_intermediate_size": 48,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
_SPECIAL = {
    "gemma4": {"vision_config": {"hidden_size": 32, "num_hidden_layers": 1, "head_dim": 8}},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}},
    "gemma4_unified_text": {"sliding_window": 64},
    "hunyuan_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [1] * 4}},
    "kimi_k25": {"projection_hidden_size": 32},
    "llama4_vision_model": {"intermediate_size": 128},
    "muse_glimmer": {"out_hidden_size": 128, "projector_hidden_size": 32},
    "siglip_vision_model": {"vision_use_head": False},  # no language model calls that head
    "vipllava": {"vision_feature_layers": [-1, -2]},
}


def model_class(model_type):
    return getattr(transformers, TYPES[model_type])


def config(model_type):
    """An image is 4 patches by 4."""
    return tiny.whole_config(model_type, _for_images)


def _for_images(default):
    known = default.to_dict()
    values = {name: size for name, size in _SIZES.items() if known.get(name) is not None}
    special = [name for name in known if _SPECIAL_ID.fullmatch(name)]
    values |= {x: IMAGE if _IMAGE_ID.match(x) else IMAGE + 1 + i for i, x in enumerate(special)}
    if "image_size" in known and known.get("patch_size"):
        side, values["patch_size"] = 4 * _first(known["patch_size"]), known["patch_size"]
        values["image_size"] = side if isinstance(known["image_size"], int) else [side, side]
    return values | _SPECIAL.get(default.model_type, {})


def _first(size):
    return size if isinstance(size, int) else size[0]


def pair(model_type):
    """Under "packattn" and under "eager"."""
    recipe = model_class(model_type), config(model_type)
    return tuple(tiny.build_class(*recipe, name) for name in ("packattn", "eager"))


def examples(eager):
    """With one image, none, two, and one. The second has a single token."""
    narrow, wide = (_image_that_runs(eager, width) for width in (4, 8))
    return [
        _example(eager, [3, narrow, 4]),
        _example(eager, [1]),
        _example(eager, [1, wide, 2, narrow, 7]),
        _example(eager, [6]),
        _example(eager, [wide, 3]),
    ]


def _image_that_runs(model, width):
    """Its columns, and how many tokens it takes. The model's errors are the only specification."""
    errors = []
    for image in _candidates(model, width):
        counts = [4, 1, 16, width + 4]  # the last for HunYuan-VL, whose error in 5.17 misreports it
        for count in counts:
            try:
                with torch.no_grad():
                    alone(model, _example(model, [2, (image, count), 2]))
                return image, count
            except Exception as error:
                errors.append(repr(error))
                features = [int(x) for x in re.findall(r"features:? (\d+)", str(error))]
                counts += [
                    x for n in features for x in (n, n // 32) if 0 < x < 200 and x not in counts
                ]
    raise ValueError(
        f"no form of image runs: {errors[-1] if errors else 'it takes no pixel_values'}"
    )


def _candidates(model, width):
    takes = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", model.config)
    patch = _first(getattr(vision, "patch_size", 14))
    side = _first(getattr(vision, "image_size", 4 * patch))
    if "image_grid_thw" in takes:
        more = {"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in takes else {}
        for shape in [6 * patch**2], [3 * patch**2], [3, patch, patch]:
            pixels = torch.randn(4 * width, *shape)
            yield {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, width]])} | more
    elif "spatial_shapes" in takes:
        yield {
            "pixel_values": torch.randn(1, 32, 3 * patch**2),
            "spatial_shapes": torch.tensor([[4, width]]),
            "pixel_attention_mask": (torch.arange(32) < 4 * width).int()[None],
        }
    elif "image_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        for size in patch, getattr(vision, "model_patch_size", patch):
            yield {"pixel_values": torch.rand(1, 36, 3 * size**2), "image_position_ids": places}
    elif "pixel_values" in takes:
        for sizes in {}, {"image_sizes": torch.tensor([[side, side]])}:
            for crops in [], [1], [2]:
                yield {"pixel_values": torch.randn(1, *crops, 3, side, side)} | sizes
        yield {"pixel_values": torch.randn(1, 4, 3 * patch**2)}
        yield {"pixel_values": torch.randn(1, 2, patch, patch, 3)}
        tiles = {"pixel_attention_mask": torch.ones(1, 2, dtype=torch.bool)}
        yield {"pixel_values": torch.randn(1, 2, 3, side, side)} | tiles


def _example(model, parts):
    """From runs of text, each given by its length, and images."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(5, FIRST_SPECIAL, (part,)).tolist()
        else:
            ids += [IMAGE] * part[1]
            images.append(
                part[0] | {"pixel_values": part[0]["pixel_values"] * torch.rand(()).add(1)}
            )
    ids = torch.tensor(ids)
    example = {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE, -100)}
    takes = inspect.signature(model.forward).parameters
    if "mm_token_type_ids" in takes:
        example["mm_token_type_ids"] = (ids == IMAGE).long()
    if model.config.model_type == "paligemma":  # 0 for the prefix, which is all but two tokens
        example["token_type_ids"] = (torch.arange(len(ids)) >= len(ids) - 2).long()
        example["labels"] = ids.masked_fill(example["token_type_ids"] == 0, -100)
    elif "token_type_ids" in takes:
        example["token_type_ids"] = (ids == IMAGE).long()
    return example | {key: torch.cat([x[key] for x in images]) for key in (images or [()])[0]}


def alone(model, example):
    inputs = {key: x[None] if "_ids" in key and x.ndim == 1 else x for key, x in example.items()}
    return model(**inputs | {"labels": example["labels"][None]}, use_cache=False)


def check(model, eager, rows, batch):
    """The logits, the loss and the gradients of a packed batch, against each example alone."""
    outputs = [alone(eager, row) for row in rows]
    counts = [int((row["labels"][1:] != -100).sum()) for row in rows]
    expected = sum(x.loss * n for x, n in zip(outputs, counts, strict=True) if n) / sum(counts)
    output = model(**batch)
    real = batch["seq_idx"] >= 0 if "seq_idx" in batch else batch["input_ids"] != 0
    judge.compare(output.logits[real], torch.cat([x.logits[0] for x in outputs]), "the logits")
    judge.compare(output.loss, expected, "the loss")
    judge.compare(
        tiny.gradient(model, output.loss), tiny.gradient(eager, expected), "the gradients"
    )


def judge_type(model_type):
    """The verdict with images, and its detail."""
    try:
        kind, settings = model_class(model_type), config(model_type)
        if judge.is_too_large(kind, settings):
            return NO_IMAGES, "too large"
        eager = tiny.build_class(kind, settings, "eager")
        rows = examples(eager)
        for row in rows:
            tiny.gradient(eager, alone(eager, row).logits.clamp(min=-1e4).mean())
    except Exception as error:
        return NO_IMAGES, repr(error)
    longest = max(len(row["input_ids"]) for row in rows)
    try:
        model = tiny.build_class(kind, settings, "packattn")
        for collate in Collator(), Collator(2 * longest + 8, rows=3):
            check(model, eager, rows, collate(rows))
    except judge.Mismatch as error:
        return judge.WRONG, str(error)
    except Exception as error:
        return judge.classify(error)
    return judge.MATCHES, ""
