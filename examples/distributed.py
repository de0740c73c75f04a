"""Packed training of a small Llama on several GPUs, or on CPU processes if there are none.

torchrun --standalone --nproc-per-node 2 -m examples.distributed [--fsdp] [--split]
"""

import argparse
import itertools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import packattn.hf  # noqa: F401
from examples.text import python_docstrings, split_long
from packattn.packing import Collator, PackedBatchSampler, StepLoss
from packattn.parallel import split_batch

CAPACITY, ACCUMULATION, STEPS = 512, 2, 10


def train(device: torch.device, fsdp: bool, split: bool) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=8, num_key_value_heads=2, use_cache=False,
        attn_implementation="packattn",
    )  # fmt: skip
    model = LlamaForCausalLM(config).to(device)
    if fsdp:
        mesh = init_device_mesh(device.type, (ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    documents: Any = [list(text) for text in split_long(python_docstrings(), CAPACITY)]
    sampler = PackedBatchSampler(
        [len(document) for document in documents],
        CAPACITY,
        rank=0 if split else rank,  # ranks that share a pack must draw the same one
        world_size=1 if split else ranks,
    )
    loader = iter(DataLoader(documents, batch_sampler=sampler, collate_fn=Collator()))

    for step in range(STEPS):
        batches = [
            {key: x.to(device) if torch.is_tensor(x) else x for key, x in batch.items()}
            for batch in itertools.islice(loader, ACCUMULATION)
        ]
        batches = [split_batch(batch) for batch in batches] if split else batches
        step_loss, total = StepLoss(batches), torch.zeros((), device=device)
        for batch in batches:
            inputs = {key: x for key, x in batch.items() if key != "labels"}
            loss = step_loss(model(**inputs).logits, batch)
            loss.backward()
            total += loss.detach() / ranks
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total:.4f} on {step_loss.count:.0f} targets")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true", help="shard the weights, in place of DDP")
    parser.add_argument("--split", action="store_true", help="share each pack among the ranks")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, arguments.fsdp, arguments.split)
    dist.destroy_process_group()  # only now: a DDP model that outlives its group can hang on gloo


if __name__ == "__main__":
    main()
