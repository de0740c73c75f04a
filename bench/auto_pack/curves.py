"""A small BERT trains twice on the same batches: padded, and with `auto_pack`.

    python -m bench.auto_pack.curves [--picture docs/bert.svg]

The two take turns, step by step, so that a busy spell falls on both. The exit status is 1 if
pretraining is less than 1.9 times as fast packed.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from bench.auto_pack import bert
from packattn import devices, tables
from packattn.bench import results
from packattn.hf import auto_pack

TASKS = {"Masked LM and next sentence": bert.PRETRAINING, "Span extraction": bert.SPANS}
SHAPE = {
    "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4,
    "num_attention_heads": 4,
}  # fmt: skip
TARGET, PACKS, WARM_UP = 1.9, 4, 20


class Run(NamedTuple):
    losses: dict[str, list[float]]  # padded and packed
    packing_factor: float
    speed_up: float


def train(task: bert.Task, steps: int, device: torch.device) -> Run:
    torch.manual_seed(0)
    config = transformers.BertConfig(**SHAPE, **bert.NO_DROPOUT, attn_implementation="sdpa")
    models = {"padded": getattr(transformers, task.head)(config).to(device).train()}
    models["packed"] = copy.deepcopy(models["padded"])
    stats = auto_pack(models["packed"], mask_span_padding=task is bert.SPANS).stats
    optimizers = {way: torch.optim.AdamW(x.parameters(), fused=True) for way, x in models.items()}
    losses: dict[str, list[float]] = {way: [] for way in models}
    seconds = dict.fromkeys(models, 0.0)
    batches = bert.batches(task, bert.words_of_docstrings(config.vocab_size), PACKS)
    for step, batch in enumerate(itertools.islice(batches, steps)):
        batch = {key: x.to(device) for key, x in batch.items()}
        for way, model in models.items():
            start = time.perf_counter()
            optimizers[way].param_groups[0]["lr"] = 3e-4 * min((step + 1) / WARM_UP, 1)
            (loss := model(**batch).loss).backward()
            optimizers[way].step()
            model.zero_grad()
            losses[way].append(loss.item())
            seconds[way] += (time.perf_counter() - start) * (step > 0)  # the first may compile
    return Run(losses, stats.given / stats.computed, seconds["padded"] / seconds["packed"])


def draw(runs: dict[str, Run], picture: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "bert"})
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (name, run) in zip(figure.subplots(1, len(runs)), runs.items(), strict=True):
        axes.plot(run.losses["padded"], color="#f2a65a", linewidth=2.5, label="Padded")
        axes.plot(run.losses["packed"], color="#b5311b", linewidth=0.8, label="Packed")
        axes.set(title=name, xlabel="Step", ylabel="Training loss")
        axes.legend()
    figure.savefig(picture, metadata={"Date": None})


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--picture", type=Path, metavar="FILE")
    devices.add_argument(parser)
    arguments = parser.parse_args(argv)
    if not 2 <= arguments.steps <= 1000:
        parser.error("--steps must be from 2 to 1,000")
    if arguments.picture:
        results.require_writable(arguments.picture)
    device = devices.resolve(arguments.device)
    runs = {name: train(task, arguments.steps, device) for name, task in TASKS.items()}
    rows = [["", "packing factor", "speed-up", "last 20, padded", "packed", "largest gap"]]
    for name, (losses, factor, speed_up) in runs.items():
        gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
        ends = [f"{statistics.mean(x[-20:]):.4f}" for x in losses.values()]
        rows.append([name, f"{factor:.2f}", f"{speed_up:.2f} x", *ends, f"{gap:.1e}"])
    print(tables.aligned(rows))
    if arguments.picture:
        draw(runs, arguments.picture)
    return int(next(iter(runs.values())).speed_up < TARGET)


if __name__ == "__main__":
    sys.exit(main())
