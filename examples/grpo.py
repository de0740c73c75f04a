"""GRPO with TRL. One line computes a prompt once for all its responses. Generation is as before.

python -m examples.grpo [MODEL]
"""

import argparse
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import packattn.hf


def has_the_sum(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(x in reply[0]["content"]) for reply, x in zip(completions, answer, strict=True)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sums = [
        {"prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}], "answer": str(a + b)}
        for a in range(20, 28)
        for b in range(30, 38)
    ]
    on_gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        "grpo-output",
        num_generations=8,
        max_completion_length=16,
        max_steps=3,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    trainer = GRPOTrainer(
        parser.parse_args(argv).model, has_the_sum, settings, train_dataset=Dataset.from_list(sums)
    )
    packing = packattn.hf.auto_pack(trainer)
    trainer.train()
    print(packing.stats)


if __name__ == "__main__":
    main()
