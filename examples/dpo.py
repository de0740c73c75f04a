"""DPO with TRL. One line drops the padding, and computes each pair's prompt once.

python -m examples.dpo [MODEL]
"""

import argparse

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import packattn.hf


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
            "chosen": [{"role": "assistant", "content": f"It is {a + b}."}],
            "rejected": [{"role": "assistant", "content": "I would rather not say what it is."}],
        }
        for a in range(8)
        for b in range(8)
    ]
    on_gpu = torch.cuda.is_available()
    settings = DPOConfig(
        "dpo-output", max_steps=3, save_strategy="no", bf16=on_gpu, use_cpu=not on_gpu
    )
    trainer = DPOTrainer(
        parser.parse_args(argv).model, args=settings, train_dataset=Dataset.from_list(pairs)
    )
    packing = packattn.hf.auto_pack(trainer)
    trainer.train()
    print(packing.stats)


if __name__ == "__main__":
    main()
