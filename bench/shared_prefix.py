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
from packattn import Layout
from packattn.bench import options, results, timer

PROMPT, RESPONSES, RESPONSE = 512, 8, 64
VOCABULARY = 256


def step(model: GPT, ids: Tensor, layout: Layout, positions: Tensor, pairs: Tensor) -> Tensor:
    with packattn.packed(layout):
        logits = model(ids[None], positions)[0]
    loss = F.cross_entropy(logits[pairs[0]].float(), ids[pairs[1]])
    torch.autograd.grad(loss, list(model.parameters()))
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=options.seconds, default=5.0)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device = options.choose_device(arguments.device)

    torch.manual_seed(0)
    width, layers = (2048, 8) if device.type == "cuda" else (128, 2)
    model = GPT(VOCABULARY, width, width // 64, layers, PROMPT + RESPONSE)
    model.to(device, options.default_dtype(device))
    prompt = torch.randint(VOCABULARY, (PROMPT,))
    responses = torch.randint(VOCABULARY, (RESPONSES, RESPONSE))
    forms = {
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
    for name, (ids, layout) in forms.items():
        positions, pairs = layout.position_ids(), torch.stack(layout.target_indices())
        answers = pairs[:, positions[pairs[1]] >= PROMPT]
        tasks[name] = partial(
            step, model, *(x.to(device) for x in (ids, layout, positions, answers))
        )

    result = results.start("shared prefix", "measured", device)
    result.update(model={"width": width, "layers": layers}, forms={})
    print(results.describe(result))
    for name, timing in timer.measure(tasks, device, seconds=arguments.seconds).items():
        tokens, loss = len(forms[name][0]), float(tasks[name]())
        result["forms"][name] = {"tokens": tokens, "loss": loss, "time": timing._asdict()}
        print(f"{name:9}{tokens:6,} tokens  loss {loss:.5f}  {timing.median * 1e3:7.1f} ms")
    if arguments.json:
        results.write(arguments.json, result)


if __name__ == "__main__":
    main()
