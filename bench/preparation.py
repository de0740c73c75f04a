"""From chats in JSON Lines to packed Parquet: `packattn pack` beside TRL's `SFTTrainer`.

Each run is a new process with an empty cache, timed from start to exit. Memory is the peak of its
largest process. The chats are synthetic: one to three exchanges of Python's own docstrings.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from examples.text import python_docstrings
from packattn import tables
from packattn.packing.files.workers import default_processes

CAPACITY = 4096
SCALE = 10
MAX_TIME_GROWTH = 12
MAX_BYTES_FOR_A_DOCUMENT = 64  # its length, and its place in the packs
_WIDTHS = (10, 10, 10, 16, 14, 9, 8)


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int


def write_chats(path: Path, count: int) -> None:
    texts = [text.decode() for text in python_docstrings() if len(text) < 1500]
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * generator.randint(1, 3)
            messages = [{"role": role, "content": generator.choice(texts)} for role in roles]
            print(json.dumps({"messages": messages}), file=file)


def prepare_with_trl(data: str, out: str, tokenizer: str, template: str, options: str) -> None:
    import datasets
    import transformers
    import trl

    train_on, processes = json.loads(options)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    words.chat_template = Path(template).read_text()
    config = transformers.LlamaConfig(
        vocab_size=len(words), hidden_size=8, num_attention_heads=1, num_hidden_layers=0
    )
    arguments = trl.SFTConfig(
        f"{out}-run",
        packing=True,
        max_length=CAPACITY,
        assistant_only_loss=train_on == "assistant",
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
    )
    chats = datasets.load_dataset("json", data_files=data, split="train", cache_dir=f"{out}-cache")
    model = transformers.LlamaForCausalLM(config)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=chats, processing_class=words)
    trainer.train_dataset.to_parquet(f"{out}/train.parquet")


def measure(
    who: str, data: Path, template: str, train_on: str, flags: argparse.Namespace
) -> Figures:
    import pyarrow.compute as pc
    import pyarrow.dataset
    import trl

    jinja = str(Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja")
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        out = f"{scratch}/out"
        if who == "TRL":
            options = json.dumps([train_on, flags.num_proc])
            call = "import sys, bench.preparation as b; b.prepare_with_trl(*sys.argv[1:])"
            command = ["-c", call, str(data), out, flags.tokenizer, jinja, options]
        else:
            command = ["-m", "packattn", "pack", str(data), "--capacity", str(CAPACITY)]
            command += ["--out", out, "--tokenizer", flags.tokenizer, "--chat-template", jinja]
            command += ["--train-on", train_on, "--num-proc", str(flags.num_proc)]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError(f"{who} failed: {Path(log.name).read_text()[-2000:]}")
        batches = pyarrow.dataset.dataset(out).to_batches(["seq_lengths"])
        counts = [(len(x), pc.sum(pc.list_flatten(x[0])).as_py()) for x in batches]
    packs, tokens = map(sum, zip(*counts, strict=True))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cells = [who, template, train_on, f"{tokens:,} tokens", f"{packs:,} packs"]
    cells += [f"{seconds:.1f} s", f"{peak / 1e9:.3f} GB"]
    print(tables.row(cells, _WIDTHS, left=3), flush=True)
    return Figures(seconds, peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-proc", type=int, default=default_processes())
    flags, targets, ours = parser.parse_args(), {}, []
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(data := Path(scratch, "chats.jsonl"), flags.chats)
        for case in ("smollm2", "auto"), ("smollm2", "assistant"), ("qwen3", "assistant"):
            ours.append(measure("packattn", data, *case, flags))
            speedup = measure("TRL", data, *case, flags).seconds / ours[-1].seconds
            targets[f"{speedup:.2f} times as fast as TRL: {', '.join(case)}"] = speedup >= 1
        write_chats(data, SCALE * flags.chats)
        small, large = ours[0], measure("packattn", data, "smollm2", "auto", flags)
    growth = large.seconds / small.seconds
    each = (large.peak_bytes - small.peak_bytes) / ((SCALE - 1) * flags.chats)
    targets[f"{growth:.1f} times the time for {SCALE} times the chats"] = growth <= MAX_TIME_GROWTH
    targets[f"{each:.0f} bytes more for each chat more"] = each <= MAX_BYTES_FOR_A_DOCUMENT
    for what, met in targets.items():
        print(tables.row(["met" if met else "MISSED", what], [6]))
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
