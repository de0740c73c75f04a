"""A model's forward and backward on responses to one prompt: with it repeated, and with it shared.

python -m bench.shared_prefix
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import packattn
from examples.gpt import GPT
from packattn import Layout, devices, tables
from packattn.bench import options, results, timer

PROMPT, RESPONSES, RESPONSE = 512, 8, 64
VOCABULARY = 256


def step(model: GPT, ids: Tensor, layout: Layout, *, positions: Tensor, pairs: Tensor) -> Tensor:
    with packattn.packed(layout):
        logits = model(ids[None], positions)[0]
    loss = F.cross_entropy(logits[pairs[0]].float(), ids[pairs[1]])
    torch.autograd.grad(loss, list(model.parameters()))
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    devices.add_argument(parser)
    parser.add_argument("--seconds", type=options.seconds, default=5.0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device = devices.resolve(arguments.device)

    torch.manual_seed(0)
    width, layers = (2048, 8) if device.type == "cuda" else (128, 2)
    model = GPT(VOCABULARY, width, width // 64, layers, PROMPT + RESPONSE)
    model.to(device, options.default_dtype(device))
    prompt = torch.randint(VOCABULARY, (PROMPT,))
    responses = torch.randint(VOCABULARY, (RESPONSES, RESPONSE))
    packs = {
        "repeated": (
            torch.cat([prompt.expand(RESPONSES, -1), responses], 1).flatten(),
            Layout.from_lengths([PROMPT + RESPONSE] * RESPONSES),
        ),
        "shared": (
            torch.cat([prompt, responses.flatten()]),
            Layout.from_groups([(PROMPT, [RESPONSE] * RESPONSES)]),
        ),
    }
    tasks = {}
    for name, (ids, layout) in packs.items():
        positions, pairs = layout.position_ids(), torch.stack(layout.target_indices())
        answers = pairs[:, positions[pairs[1]] >= PROMPT]
        tasks[name] = partial(
            step, model, ids.to(device), layout.to(device), positions=positions.to(device),
            pairs=answers.to(device),
        )  # fmt: skip

    result = results.start("shared prefix", "measured", device)
    result.update(model={"width": width, "layers": layers}, forms={})
    print(results.describe(result))
    for name, timing in timer.measure(tasks, device, seconds=arguments.seconds).items():
        tokens, loss = len(packs[name][0]), float(tasks[name]())
        result["forms"][name] = {"tokens": tokens, "loss": loss, "time": timing._asdict()}
        cells = name, f"{tokens:,} tokens", f"loss {loss:.5f}", f"{timing.median * 1e3:.1f} ms"
        print(tables.row(cells, (8, 12, 12, 10)))
    if arguments.json:
        results.write(arguments.json, result)


if __name__ == "__main__":
    main()
