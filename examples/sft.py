"""Supervised fine-tuning with TRL, packed, with LoRA.

packattn needs only its import and `attn_implementation`. The call of `verify` is optional.

python -m examples.sft [MODEL]
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import packattn.hf


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args(argv).model

    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="packattn", dtype="float32"
    )
    print(packattn.verify(model))

    sums = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
            "completion": [{"role": "assistant", "content": f"It is {a + b}."}],
        }
        for a in range(8)
        for b in range(8)
    ]
    on_gpu = torch.cuda.is_available()
    settings = SFTConfig(
        "sft-output",
        packing=True,
        max_length=128,
        per_device_train_batch_size=2,
        max_steps=5,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(sums),
        processing_class=AutoTokenizer.from_pretrained(name),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()


if __name__ == "__main__":
    main()
