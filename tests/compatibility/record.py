"""Records a release: its public surface, and one small file of each format that it stores.

    python -m tests.compatibility.record

Run this at the commit to be released, and commit the new folder under `releases/`. The tests find
it by themselves. Never rewrite an earlier folder: it stands for the programs and files that users
have. `releases/0.1.0` was written by commit 3986bcb.

Only `tuning_file` uses internal names, so it may first need to follow them.
"""

import contextlib
import getpass
import json
import os
import pickle
import random
import shutil
import socket
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

import packattn
from packattn.cli import main as packattn_command
from packattn.packing import PackedBatchSampler
from tests.compatibility import surface

CHECKOUT = Path(packattn.__file__).parents[1]


def write_json(name, parts):
    """One line for each entry of each part, so that the file reads as a list."""

    def lines(part):
        if not isinstance(part, dict):
            return json.dumps(part)
        entries = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        return "{\n" + ",\n".join(entries) + "\n }"

    body = ",\n".join(f" {json.dumps(key)}: {lines(part)}" for key, part in parts.items())
    Path(name).write_text(f"{{\n{body}\n}}\n")


def run(line, output=os.devnull):
    with open(output, "w") as file, contextlib.redirect_stdout(file):
        assert packattn_command(line.split()) == 0


def models():
    """The control never meets packattn. It tells a change in transformers from one in packattn."""

    def save(name, attention):
        config = transformers.LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            initializer_range=0.5,  # large enough to show a leak
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        torch.save(model.eval(), f"model-{name}.pt")

    assert "packattn.hf" not in sys.modules
    save("control", "eager")
    import packattn.hf  # noqa: F401

    save("packattn", "packattn")
    save("sdpa", "sdpa")


def exported_programs():
    """As with the models, the control tells a change in torch from one in packattn."""

    class Attention(torch.nn.Module):
        def forward(self, q, k, v, cu_seqlens, sinks):
            return packattn.attention(q, k, v, cu_seqlens, window=(3, 0), softcap=2.0, sinks=sinks)

    class Control(torch.nn.Module):
        def forward(self, q, k, v, cu_seqlens, sinks):
            return q + k

    torch.manual_seed(0)
    q, k, v = torch.randn(12, 2, 8), torch.randn(12, 1, 8), torch.randn(12, 1, 8)
    inputs = q, k, v, torch.tensor([0, 3, 10]), torch.randn(2)
    for name, module in ("attention", Attention()), ("control", Control()):
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds paths
        torch.export.save(program, f"exported-{name}.pt2")


def layouts():
    built = {
        "plain": packattn.Layout.from_lengths([3, 0, 5]),
        "padded": packattn.Layout.from_segment_ids([[1, 1, 0, 0], [0, 2, 2, 2]]),
        "shared prefixes": packattn.Layout.from_groups([(3, [2, 1]), (1, [1])]),
        "tree": packattn.Layout.from_tree(
            [2, 2, 1, 1, 2], [-1, 0, 1, 1, 0], bidirectional=[1, 0, 0, 0, 1]
        ),
    }
    Path("layouts.pickle").write_bytes(pickle.dumps(built))


def sampler_states():
    lengths = random.Random(0).choices(range(1, 40), k=60)
    saved = {}
    for algorithm in ("best", "lpfhp", "spfhp", "sequential"):
        arguments = {"lengths": lengths, "capacity": 36, "algorithm": algorithm, "seed": 5}
        arguments |= {"rank": 1, "world_size": 2, "rows": 2, "overlong": "drop"}
        sampler = PackedBatchSampler(**arguments)
        sampler.set_epoch(3)
        batches = iter(sampler)
        next(batches), next(batches)
        saved[algorithm] = {"arguments": arguments, "state": sampler.state_dict()}
        saved[algorithm]["remaining_batches"] = list(batches)
    write_json("sampler-states.json", saved)


def packed_data():
    with open("documents.jsonl", "w") as file:
        for index, length in enumerate([5, 2, 11, 3, 6, 1, 4]):
            ids = [100 * index + place for place in range(length)]
            mask = [int(place >= length // 2) for place in range(length)]
            print(json.dumps({"input_ids": ids, "loss_mask": mask, "source": "none"}), file=file)
    line = "pack documents.jsonl --capacity 8 --overlong split --out packed --json --quiet"
    run(line, output="pack-report.json")


def benchmark_results():
    run(
        "bench --device cpu --tokens 128 --heads 2 --kv-heads 1 --head-sizes 64 --seconds 0 "
        "--workloads sst2 fixed-32 --json bench.json "
        "--contenders packattn-torch packattn-triton sdpa-padded"
    )
    shutil.copyfile(CHECKOUT / "bench/results/counts-sm_80.json", "counts.json")


def tuning_file():
    from packattn.backends import gpu, tuning
    from packattn.backends.cuda import extension

    target = gpu.Gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108, 166_912)
    winners = {
        tuning.TuningKey(torch.bfloat16, 64, gqa=True),
        tuning.TuningKey(torch.float16, 128, gqa=False),
    }
    kernels = SimpleNamespace(SOURCE_DIGEST="0123456789abcdef")
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        mock.patch.object(extension, "load", return_value=kernels),
    ):
        evidence = {"note": "made up for a test; nothing was timed"}
        path = tuning.save(target, tuning.Choice(frozenset(winners)), evidence)
        copy = Path("cache", path.relative_to(cache))
        copy.parent.mkdir(parents=True)
        shutil.copyfile(path, copy)


def check_anonymous(path):
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    places = CHECKOUT, Path(__file__).parent, Path.home(), sys.prefix, tempfile.gettempdir()
    for private in *places, socket.gethostname(), f"/{getpass.getuser()}":
        assert str(private).encode() not in content, f"{path} holds {private}"


def main():
    folder = Path(__file__).parent / "releases" / packattn.__version__
    folder.mkdir(parents=True)
    print(f"Recording {CHECKOUT} in {folder}")
    os.chdir(folder)
    models()
    exported_programs()
    layouts()
    sampler_states()
    packed_data()
    benchmark_results()
    tuning_file()
    write_json("surface.json", surface.describe())
    for path in filter(Path.is_file, folder.rglob("*")):
        check_anonymous(path)


if __name__ == "__main__":
    main()
