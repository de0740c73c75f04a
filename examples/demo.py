"""Train a small GPT on real text twice, padded and then packed, from the same start.

python -m examples.demo [FILE]
"""

import argparse
import copy
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import packattn
from examples import emulated, text, tuned
from examples.gpt import GPT
from packattn import devices, tables

LONGEST = 384  # bytes in a document
IGNORED = -100
HEAD_DIM = 64
# Without cuDNN, which plans anew for each length and would make padding look slower than it is.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Batch = list[Tensor]
Loss = Callable[[GPT, Batch], Tensor]


def padded_loss(model: GPT, batch: Batch) -> Tensor:
    """One row for each document. A causal mask already hides the padding on the right."""
    ids = pad_sequence(batch, batch_first=True, padding_value=IGNORED)
    with sdpa_kernel(SDPA_KERNELS):
        logits = model(ids.clamp(min=0), torch.arange(ids.shape[1], device=ids.device))
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=IGNORED)


def packed_loss(model: GPT, batch: Batch, backend: str) -> Tensor:
    """One row for all. Positions restart, and a document's first token is no target."""
    ids = torch.cat(batch)
    layout = packattn.Layout.from_lengths([len(document) for document in batch]).to(ids.device)
    positions = layout.position_ids(len(ids))
    with packattn.packed(layout, backend=backend):
        logits = model(ids[None], positions)[0]
    labels = ids.masked_fill(positions == 0, IGNORED)
    return F.cross_entropy(logits[:-1], labels[1:], ignore_index=IGNORED)


def train(model: GPT, batches: list[Batch], loss_of: Loss) -> tuple[Tensor, float]:
    """Each step's loss, and the seconds that the steps took."""
    on_gpu = batches[0][0].is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    start, losses = time.perf_counter(), []
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), time.perf_counter() - start


def train_warm(model: GPT, batches: list[Batch], loss_of: Loss) -> tuple[Tensor, float]:
    """A copy goes first. On a GPU each new shape costs a compile, a plan or an allocation."""
    train(copy.deepcopy(model), batches if batches[0][0].is_cuda else batches[:1], loss_of)
    return train(model, batches, loss_of)


def compare_training(model: GPT, batches: list[Batch], backend: str) -> bool:
    tokens = sum(len(document) for batch in batches for document in batch)
    padded_tokens = sum(len(batch) * max(map(len, batch)) for batch in batches)
    print(f"{len(batches)} steps of {len(batches[0])} documents: {tokens:,} tokens.")
    padding = 1 - tokens / padded_tokens
    print(f"Padded to each batch's longest, {padding:.0%} of the rows is padding.\n")
    padded, padded_seconds = train_warm(copy.deepcopy(model), batches, padded_loss)
    packed, packed_seconds = train_warm(model, batches, partial(packed_loss, backend=backend))

    rows = [["step", "padded", "packed"]]
    for step in sorted({*range(0, len(batches), max(len(batches) // 5, 1)), len(batches) - 1}):
        rows.append([str(step + 1), f"{padded[step]:.4f}", f"{packed[step]:.4f}"])
    rates = [f"{tokens / seconds:,.0f}" for seconds in (padded_seconds, packed_seconds)]
    print(tables.aligned([*rows, ["tokens/second", *rates]], left=0))
    gap = float((padded - packed).abs().max())
    print(f"\nThe losses differ by at most {gap:.1e}.")
    print(f"Packed training ran at {padded_seconds / packed_seconds:.1f} times the speed.")
    return gap <= (5e-2 if batches[0][0].is_cuda else 1e-3)  # bfloat16, or float32


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own docstrings")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    try:
        texts = text.paragraphs(arguments.file) if arguments.file else text.python_docstrings()
    except OSError as error:
        parser.error(str(error))
    if not (documents := text.split_long(texts, LONGEST)):
        parser.error(f"{arguments.file} holds no document of two bytes or more")

    device = devices.resolve()
    on_gpu = device.type == "cuda"
    width, layers, size = (512, 6, 128) if on_gpu else (128, 2, 16)
    heads, backend = width // HEAD_DIM, "torch"
    if on_gpu:
        tuned.tune_once(device)
        backend = tuned.chosen_backend(device, heads, HEAD_DIM)
    print(f"{len(documents):,} documents, on {device}, with the '{backend}' backend.")

    torch.manual_seed(0)
    model = GPT(256, width, heads, layers, positions=LONGEST).to(device)
    draw = random.Random(0).choices
    batches = [
        [torch.tensor(list(document), device=device) for document in draw(documents, k=size)]
        for _ in range(arguments.steps)
    ]
    agree = compare_training(model, batches, backend)
    if not on_gpu:
        print("\nOne batch again, through the compiled sm_90 kernels on an emulated H100.")
        print("The first run compiles them and the emulator, which takes a few minutes.\n")
        os.environ.pop("TRITON_INTERPRET", None)  # with it, Triton would compile nothing
        agree &= emulated.compare_kernels(model, lambda gpt, on: packed_loss(gpt, batches[0], on))
    print("\nThey agree." if agree else "\nFAILED: they do not agree.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
