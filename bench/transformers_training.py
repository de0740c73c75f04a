"""Real tokens a second when a small model trains on a CPU: padded, length-sorted and packed.

    python -m bench.transformers_training [--models qwen3_5_text] [--workloads wikipedia r1]

Each method trains on the same documents, in about as many steps. Padded batches use "sdpa", and are
padded only to their longest document. The exit status is 1 if packing misses its goal over random
batches that are at least half padding: twice their speed, or for a hybrid 1.5 times.
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
import time
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

import packattn.hf  # noqa: F401
from packattn import tables
from packattn.bench.workloads import draw
from packattn.packing import Collator, PackedBatchSampler

BATCH, STEPS, VOCABULARY = 16, 6, 1024
RANDOM, PACKED = "random, padded", "packed"
ModelInputs = dict[str, Any]

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 768,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
}  # fmt: skip
# By model type. Each hybrid has three mixers to one attention layer.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 2},
    "qwen3_5_text": {
        "num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4,
        "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    },
    "lfm2": {"num_hidden_layers": 4, "layer_types": [*["conv"] * 3, "full_attention"]},
    "bamba": {
        "num_hidden_layers": 4, "attn_layer_indices": [3], "mamba_n_heads": 8, "mamba_d_head": 64,
        "mamba_d_state": 64, "mamba_chunk_size": 64,
    },
}  # fmt: skip


class TrainingSpeed(NamedTuple):
    padding: float  # as a share of all the tokens in the batches
    tokens_per_second: float  # padding is not counted


def padded(documents: list[torch.Tensor]) -> list[ModelInputs]:
    batches = []
    for first in range(0, len(documents), BATCH):
        labels = pad_sequence(
            documents[first : first + BATCH], batch_first=True, padding_value=-100
        )
        batches += [
            {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}
        ]
    return batches


def packed(documents: list[torch.Tensor]) -> list[ModelInputs]:
    lengths = [len(ids) for ids in documents]
    sampler = PackedBatchSampler(lengths, max(*lengths, -(-sum(lengths) // STEPS)))
    return [Collator()([documents[index] for index in indices]) for indices in sampler]


def seconds_to_train(model_type: str, attention: str, batches: list[ModelInputs]) -> float:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | MODELS[model_type])
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    start = time.process_time()
    for batch in batches:
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.process_time() - start


def measure(model_type: str, workload: str, repeats: int) -> dict[str, TrainingSpeed]:
    lengths = itertools.islice(draw(workload, 10**7), BATCH * STEPS)
    documents = [torch.randint(VOCABULARY, (length,)) for length in lengths]
    tokens = sum(map(len, documents))
    methods = {
        RANDOM: ("sdpa", padded(documents)),
        "length-sorted": ("sdpa", padded(sorted(documents, key=len))),
        PACKED: ("packattn", packed(documents)),
    }
    seconds = dict.fromkeys(methods, math.inf)
    for _ in range(repeats):  # interleaved, so that a busy spell does not fall on one method
        for name, (attention, batches) in methods.items():
            seconds[name] = min(seconds[name], seconds_to_train(model_type, attention, batches))
    return {
        name: TrainingSpeed(
            padding=1 - tokens / sum(batch["input_ids"].numel() for batch in batches),
            tokens_per_second=tokens / seconds[name],
        )
        for name, (_, batches) in methods.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama"])
    parser.add_argument("--workloads", nargs="+", default=["sst2", "alpaca", "wikipedia"])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run is reported")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    torch.set_num_threads(1)
    missed = False
    for model_type, workload in itertools.product(arguments.models, arguments.workloads):
        speeds = measure(model_type, workload, arguments.repeats)
        baseline = speeds[RANDOM].tokens_per_second
        rows = [[f"{model_type}, {workload}", "padding", "tokens/s", "speed-up"]]
        for name, (padding, rate) in speeds.items():
            rows.append([name, f"{padding:.0%}", f"{rate:,.0f}", f"{rate / baseline:.2f} x"])
        print(tables.aligned(rows), end="\n\n", flush=True)
        goal = (2 if model_type == "llama" else 1.5) * baseline
        missed |= speeds[RANDOM].padding >= 0.5 and speeds[PACKED].tokens_per_second < goal
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
