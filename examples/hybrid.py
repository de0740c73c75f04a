"""Trains a tiny Qwen3.5, which has three Gated DeltaNet layers to each attention layer, packed.

A hybrid needs nothing that other models do not. For a real one, use `from_pretrained`.

python -m examples.hybrid [--steps N]
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, TrainingArguments, set_seed

import packattn
from examples import text
from packattn.hf import PackedTrainer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args(argv).steps

    set_seed(0)
    config = Qwen3_5TextConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=4,
        num_attention_heads=2, num_key_value_heads=1, head_dim=64,
        linear_num_key_heads=2, linear_num_value_heads=2,
        linear_key_head_dim=32, linear_value_head_dim=32,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, attn_implementation="packattn")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    print(packattn.verify(model))

    documents = text.split_long(text.python_docstrings(), 256)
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
        data = [{"input_ids": list(document)} for document in documents]
        PackedTrainer(model, settings, train_dataset=data, capacity=1024).train()


if __name__ == "__main__":
    main()
