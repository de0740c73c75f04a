"""Real tokens a second when a small Llama trains on a CPU: padded, length-sorted and packed.

    python -m bench.transformers_training [--workloads wikipedia r1]

Each way trains on the same documents, in about as many steps. Padded batches use "sdpa", and are
padded only to their longest document. The exit status is 1 if packing does not double the speed of
random batches that are at least half padding.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import packattn.hf  # noqa: F401
from packattn.bench.workloads import draw
from packattn.packing import Collator, PackedBatchSampler

BATCH, STEPS, VOCABULARY = 16, 6, 1024
Batch = dict[str, Any]


def padded(documents: list[torch.Tensor]) -> list[Batch]:
    batches = []
    for first in range(0, len(documents), BATCH):
        labels = pad_sequence(documents[first : first + BATCH], True, padding_value=-100)
        batches += [
            {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}
        ]
    return batches


def packed(documents: list[torch.Tensor]) -> list[Batch]:
    lengths = [len(ids) for ids in documents]
    sampler = PackedBatchSampler(lengths, max(*lengths, -(-sum(lengths) // STEPS)))
    return [Collator()([documents[index] for index in indices]) for indices in sampler]


def seconds_to_train(attention: str, batches: list[Batch]) -> float:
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["sst2", "alpaca", "wikipedia"])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest counts")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    missed = False
    for workload in arguments.workloads:
        lengths = itertools.islice(draw(workload, 10**7), BATCH * STEPS)
        documents = [torch.randint(VOCABULARY, (length,)) for length in lengths]
        tokens = sum(map(len, documents))
        ways = {
            "random, padded": ("sdpa", padded(documents)),
            "length-sorted": ("sdpa", padded(sorted(documents, key=len))),
            "packed": ("packattn", packed(documents)),
        }
        rounds = [
            [seconds_to_train(*way) for way in ways.values()] for _ in range(arguments.repeats)
        ]
        seconds = [min(times) for times in zip(*rounds, strict=True)]
        padding = [
            1 - tokens / sum(b["input_ids"].numel() for b in way[1]) for way in ways.values()
        ]
        print(workload)
        for name, share, taken in zip(ways, padding, seconds, strict=True):
            rate, gain = tokens / taken, seconds[0] / taken
            print(
                f"  {name:<15} {share:4.0%} padding  {rate:7,.0f} tokens/s  {gain:.2f} x",
                flush=True,
            )
        missed |= padding[0] >= 0.5 and seconds[0] < 2 * seconds[-1]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
