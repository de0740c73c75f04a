"""Teaches a tiny Qwen2-VL to name the colour of a picture, packed with examples of text alone.

Pictures are made when a batch needs them, so the data set holds each example's length. With a real
model, `encode` is one call of its processor.

python -m examples.images [--steps N]
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    Qwen2VLConfig,
    Qwen2VLImageProcessorPil,
    TrainingArguments,
    set_seed,
)

from packattn.hf import PackedTrainer

COLOURS = "red", "green", "blue", "yellow"
IMAGE = 256  # the other tokens are bytes
QUESTION = b"Colour? "
PROCESSOR = Qwen2VLImageProcessorPil()


def encode(colour: str, width: int, answer: str) -> dict[str, Any]:
    """An example with a picture of this width, or with none if that is 0."""
    example: dict[str, Any] = {"pixel_values": None, "image_grid_thw": None}
    prompt = list(f"It is {colour}. ".encode())
    if width:
        example.update(PROCESSOR(Image.new("RGB", (width, 56), colour), return_tensors="pt"))
        prompt = [IMAGE] * (len(example["pixel_values"]) // PROCESSOR.merge_size**2)
    prompt += QUESTION
    ids = prompt + list(answer.encode())
    return example | {
        "input_ids": ids,
        "labels": [-100] * len(prompt) + ids[len(prompt) :],
        "mm_token_type_ids": [int(token == IMAGE) for token in ids],
    }


def encode_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    pairs = zip(batch["colour"], batch["width"], strict=True)
    examples = [encode(colour, width, answer=colour) for colour, width in pairs]
    return {key: [example[key] for example in examples] for key in examples[0]}


def tiny_model() -> Any:
    config = Qwen2VLConfig(
        text_config={
            "vocab_size": IMAGE + 1, "hidden_size": 64, "intermediate_size": 128,
            "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1,
            "bos_token_id": None, "eos_token_id": None,
            "rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]},
        },
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 1, "hidden_size": 64},
        image_token_id=IMAGE,
    )  # fmt: skip
    return AutoModelForImageTextToText.from_config(config, attn_implementation="packattn")


def name_colour(model: Any, colour: str) -> str:
    example = encode(colour, 84, answer="")
    inputs = {key: example[key] for key in ("pixel_values", "image_grid_thw")}
    inputs |= {key: torch.tensor([example[key]]) for key in ("input_ids", "mm_token_type_ids")}
    inputs = {key: x.to(model.device) for key, x in inputs.items()}
    ids = model.eval().generate(**inputs, max_new_tokens=len(colour), suppress_tokens=[IMAGE])
    return bytes(ids[0, -len(colour) :].tolist()).decode(errors="replace")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args(argv).steps

    set_seed(0)
    rows = [{"colour": colour, "width": width} for colour in COLOURS for width in (0, 56, 112, 168)]
    data = Dataset.from_list(rows * 4)
    data = data.add_column("length", list(map(len, encode_batch(data[:])["input_ids"])))
    model = tiny_model()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=steps,
            learning_rate=3e-3,
            logging_steps=max(steps // 3, 1),
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        data = data.with_transform(encode_batch)
        PackedTrainer(model, settings, train_dataset=data, capacity=256).train()
    for colour in COLOURS:
        print(f"A {colour} picture of a new size: {name_colour(model, colour)}")


if __name__ == "__main__":
    main()
