"""A whole training step on the same documents: padded, length-sorted and packed.

    python -m bench.training_step --workloads sst2 gsm8k

Packing is timed twice, with packattn and with the best attention that torch itself has for a pack.
That splits the gain in two: what packing gives with any attention, and what packattn adds. packattn
runs on the backend that `auto` takes. The times are wall times, so the host's share counts.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples.gpt import GPT, TransformerLayer
from examples.tuned import chosen_backend
from packattn import devices, tables
from packattn.bench import options, results, timer, workloads
from packattn.bench.case import Case
from packattn.bench.contenders import CONTENDERS
from packattn.bench.contenders.base import Contender
from packattn.layout import Layout

HEAD_DIM = 64
STEPS = 4  # their documents are sorted together. More steps would leave a little less padding
IGNORED = -100
# Padding makes a batch of alpaca six times as large, and a padded token holds about 650 KB.
GPU_BYTES_PER_TOKEN = 5_000_000
# Not cuDNN, which torch prefers on sm_90, and which builds a graph for each batch's length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BatchLoss = Callable[[GPT], Tensor]


def padded_step(lengths: list[int], vocabulary: int, device: torch.device) -> BatchLoss:
    positions = torch.arange(max(lengths), device=device)
    ids = (positions % vocabulary).expand(len(lengths), -1)
    is_target = positions + 1 < torch.tensor(lengths, device=device)[:, None]
    labels = ids.roll(-1, 1).masked_fill(~is_target, IGNORED)

    def step(model: GPT) -> Tensor:
        with sdpa_kernel(SDPA_BACKENDS):
            return _loss(model(ids, positions), labels)

    return step


def packed_step(contender: Contender, vocabulary: int) -> BatchLoss:
    positions = Layout.from_lengths(contender.case.lengths).position_ids().to(contender.case.device)
    ids = positions % vocabulary
    labels = ids.masked_fill(positions == 0, IGNORED).roll(-1)

    def step(model: GPT) -> Tensor:
        shared = contender.set_up()
        x = model.tokens(ids) + model.positions(positions)
        for layer in model.layers:
            assert isinstance(layer, TransformerLayer)
            qkv = layer.qkv(x).unflatten(1, (3, layer.heads, -1)).unbind(1)
            q, k, v = map(contender.arrange, qkv)
            out = contender.restore(contender.attend(q, k, v, shared))
            x = x + layer.mix(out.flatten(1))
            x = x + layer.mlp(x)
        return _loss(model.head(x), labels)

    return step


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")


def _train(model: GPT, optimizer: torch.optim.Optimizer, steps: list[BatchLoss]) -> None:
    for step in steps:
        optimizer.zero_grad()
        step(model).backward()
        optimizer.step()


def measure(workload: str, device: torch.device, seconds: float) -> dict[str, Any]:
    on_gpu, dtype = device.type == "cuda", options.default_dtype(device)
    tokens, width, layers, vocabulary = (16384, 1024, 8, 32000) if on_gpu else (1024, 128, 2, 256)
    while on_gpu and tokens * GPU_BYTES_PER_TOKEN > torch.cuda.mem_get_info(device)[1]:
        tokens //= 2
    lengths = workloads.lengths_of(workload, STEPS * tokens)
    size = -(-len(lengths) // STEPS)
    heads = width // HEAD_DIM

    def batches(documents: list[int]) -> list[list[int]]:
        return [documents[at : at + size] for at in range(0, len(documents), size)]

    def packed(name: str) -> list[BatchLoss]:
        case = partial(
            Case, heads=heads, kv_heads=heads, head_dim=HEAD_DIM, dtype=dtype, device=device
        )
        contenders = (CONTENDERS[name](case(workload, tuple(b))) for b in batches(lengths))
        return [packed_step(contender, vocabulary) for contender in contenders]

    peer = "torch-varlen" if on_gpu else "sdpa-loop"
    ours = f"packattn-{chosen_backend(device, heads, HEAD_DIM, dtype)}"
    ways = {
        "padded": [padded_step(b, vocabulary, device) for b in batches(lengths)],
        "length-sorted": [padded_step(b, vocabulary, device) for b in batches(sorted(lengths))],
        "packed, torch's attention": packed(peer),
        "packed, packattn": packed(ours),
    }
    torch.manual_seed(0)
    model = GPT(vocabulary, width, heads, layers, max(lengths)).to(device, dtype)
    with torch.no_grad():
        losses = torch.stack(
            [torch.stack([s(model) for s in steps]).sum() for steps in ways.values()]
        )
    if not torch.allclose(losses, losses[0], rtol=2e-3 if on_gpu else 1e-5):
        raise RuntimeError(f"the padded and packed steps give different losses: {losses.tolist()}")

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tasks = {name: partial(_train, model, optimizer, steps) for name, steps in ways.items()}
    timings = timer.measure(tasks, device, seconds=seconds, cold=False, eager=True)
    rates = {name: sum(lengths) / timing.median for name, timing in timings.items()}
    return {
        "workload": workload,
        "tokens_per_step": tokens,
        "model": {"width": width, "layers": layers, "vocabulary": vocabulary},
        "attention": {"torch": peer, "packattn": ours},
        "padding": 1 - sum(lengths) / sum(len(b) * max(b) for b in batches(lengths)),
        "tokens_per_second": rates,
        "gain_from_packing": rates["packed, torch's attention"] / rates["padded"],
        "gain_from_packattn": rates["packed, packattn"] / rates["packed, torch's attention"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", default=["sst2", "alpaca", "gsm8k"])
    devices.add_argument(parser)
    parser.add_argument("--seconds", type=options.seconds, default=5.0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device = devices.resolve(arguments.device)
    if arguments.json:
        results.require_writable(arguments.json)
    result = results.start("training step", "measured", device)
    result["cases"] = []
    print(results.describe(result))
    for workload in arguments.workloads:
        result["cases"].append(case := measure(workload, device, arguments.seconds))
        print(f"\n{workload}: {case['padding']:.0%} padding when padded")
        print(
            "  Packed, torch runs {torch}, and `auto` takes {packattn}".format(**case["attention"])
        )
        rows = [[name, f"{rate:,.0f} tokens/s"] for name, rate in case["tokens_per_second"].items()]
        print(tables.aligned(rows, indent=2))
        print(f"  Packing gives {case['gain_from_packing']:.2f} x,", end=" ")
        print(f"and packattn's attention {case['gain_from_packattn']:.2f} x on top of that.")
        if arguments.json:
            results.write(arguments.json, result)


if __name__ == "__main__":
    main()
