"""Real tokens a second when a small Llama trains on a CPU: padded, length-sorted and packed.

    python -m bench.transformers_training [--workloads wikipedia r1]

Each method trains on the same documents, in about as many steps. Padded batches use "sdpa", and are
padded only to their longest document. The exit status is 1 if packing does not double the speed of
random batches that are at least half padding.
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
from transformers import LlamaConfig, LlamaForCausalLM

import packattn.hf  # noqa: F401
from packattn import tables
from packattn.bench.workloads import draw
from packattn.packing import Collator, PackedBatchSampler

BATCH, STEPS, VOCABULARY = 16, 6, 1024
RANDOM, PACKED = "random, padded", "packed"
ModelInputs = dict[str, Any]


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


def seconds_to_train(attention: str, batches: list[ModelInputs]) -> float:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=256, intermediate_size=768, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, attn_implementation=attention,
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    start = time.process_time()
    for batch in batches:
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.process_time() - start


def measure(workload: str, repeats: int) -> dict[str, TrainingSpeed]:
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
            seconds[name] = min(seconds[name], seconds_to_train(attention, batches))
    return {
        name: TrainingSpeed(
            padding=1 - tokens / sum(batch["input_ids"].numel() for batch in batches),
            tokens_per_second=tokens / seconds[name],
        )
        for name, (_, batches) in methods.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["sst2", "alpaca", "wikipedia"])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run is reported")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    torch.set_num_threads(1)
    missed = False
    for workload in arguments.workloads:
        speeds = measure(workload, arguments.repeats)
        baseline = speeds[RANDOM].tokens_per_second
        rows = [[workload, "padding", "tokens/s", "speed-up"]]
        for name, (padding, rate) in speeds.items():
            rows.append([name, f"{padding:.0%}", f"{rate:,.0f}", f"{rate / baseline:.2f} x"])
        print(tables.aligned(rows), end="\n\n", flush=True)
        missed |= speeds[RANDOM].padding >= 0.5 and speeds[PACKED].tokens_per_second < 2 * baseline
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
