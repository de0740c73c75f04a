"""Two gloo processes must give the gradients of one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from packattn.hf import PackedTrainer
from packattn.packing import Collator, PackedBatchSampler, StepLoss
from packattn.parallel import split_batch
from tests.hf import tiny
from tests.ranks import run_on_ranks, set_torchrun_variables

LENGTHS = [7, 3, 19, 12, 5, 22, 9, 14, 4, 30, 12]  # five packs, so one rank runs short
DOCUMENTS = tiny.documents(LENGTHS)
CASES = [
    ("llama", "ddp", False, "token"),
    ("llama", "fsdp", False, "document"),
    ("llama", "ddp", True, "document"),
    ("gpt_oss", "fsdp", True, "token"),  # sinks and a sliding window
]


def gradients_of_one(name, average):
    model = tiny.model(name, "eager")
    means = torch.stack([model(ids[None], labels=ids[None]).loss for ids in DOCUMENTS])
    weights = torch.tensor([length - 1 if average == "token" else 1 for length in LENGTHS])
    (means @ (weights / weights.sum())).backward()
    return [parameter.grad for parameter in model.parameters()]


def gradients_on_a_rank(rank, name, wrapper, split, average):
    model = tiny.model(name).train()
    model.gradient_checkpointing_enable()
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    place = {} if split else {"rank": rank, "world_size": 2}
    sampler = PackedBatchSampler(LENGTHS, 30, **place)
    batches = [Collator()([DOCUMENTS[index] for index in indices]) for indices in sampler]
    batches = [split_batch(batch) for batch in [*batches, Collator()([])]] if split else batches
    step_loss = StepLoss(batches, average=average)
    for batch in batches:
        step_loss(model(**batch, use_cache=False).logits, batch).backward()
    return [p.grad.full_tensor() if wrapper == "fsdp" else p.grad for p in model.parameters()]


def trainer_step(rank, folder):
    """One step of SGD at a rate of 1, so the change in the weights is the gradient."""
    set_torchrun_variables(rank)
    settings = transformers.TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", optim="sgd", learning_rate=1, max_grad_norm=0,
        per_device_train_batch_size=1, gradient_accumulation_steps=3, num_train_epochs=1,
        save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    model, data = tiny.model("llama"), [{"input_ids": ids} for ids in DOCUMENTS]
    trainer = PackedTrainer(model, settings, train_dataset=data, capacity=30)
    trainer.train()
    assert (settings.world_size, len(trainer.get_train_dataloader())) == (2, 3)
    pairs = zip(tiny.model("llama").parameters(), model.parameters(), strict=True)
    return [(before - after).detach() for before, after in pairs]


def on_a_rank(rank, folder):
    results = {case: gradients_on_a_rank(rank, *case) for case in CASES}
    return results | {"trainer": trainer_step(rank, folder)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(on_a_rank, str(tmp_path_factory.mktemp("trainer")))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ddp_fsdp_and_the_split_pack(ranks, case):
    for results in ranks:
        torch.testing.assert_close(results[case], gradients_of_one(case[0], case[-1]))


def in_pairs(rank):
    """Ranks 0 and 1 share their packs, and so do 2 and 3."""
    group, _ = torch.distributed.new_subgroups(2)
    model = DistributedDataParallel(tiny.model("llama"))
    sampler = PackedBatchSampler(LENGTHS, 30, rank=rank // 2, world_size=2)
    packs = [[DOCUMENTS[index] for index in indices] for indices in sampler]
    parts = [split_batch(Collator()(pack), group) for pack in packs]
    step_loss = StepLoss(parts, average="document")
    for part in parts:
        step_loss(model(**part).logits, part).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_split_packs_combine_with_data_parallelism():
    for gradients in run_on_ranks(in_pairs, world_size=4):
        torch.testing.assert_close(gradients, gradients_of_one("llama", "document"))


def test_packed_trainer_shards_once(ranks):
    for results in ranks:
        torch.testing.assert_close(results["trainer"], gradients_of_one("llama", "token"))


@pytest.mark.parametrize("flags", [[], pytest.param(["--fsdp", "--split"], marks=pytest.mark.slow)])
def test_the_torchrun_example(flags):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "localhost"]
    command = [
        sys.executable,
        *launch,
        "--nproc-per-node",
        "2",
        "-m",
        "examples.distributed",
        *flags,
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] - 1
