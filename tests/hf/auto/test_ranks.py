"""Two gloo ranks, whose packed batches have different lengths."""

import os

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from packattn.hf import auto_pack
from tests.hf.auto import batches, runs
from tests.ranks import run_on_ranks, set_torchrun_variables

pytest.importorskip("trl")
pytest.importorskip("peft")


def trl_on_a_rank(rank, folder, cases):
    set_torchrun_variables(rank)
    os.chdir(folder)
    found = []
    for case in cases:
        expected = runs.updates(runs.trl_trainer(*case, ddp_backend="gloo"))
        trainer = runs.trl_trainer(*case, ddp_backend="gloo")
        stats = auto_pack(trainer).stats
        found.append((runs.updates(trainer), expected, stats))
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return found


def fsdp_on_a_rank(rank):
    """Rank 1's labels count its padding, so its batch is left padded while rank 0's is packed."""
    batch = batches.padded(batches.ROWS[rank:])
    batch["labels"] = batch["input_ids"] if rank else batches.labels(batch)
    stock, model, handle = batches.twins("mistral")
    found = []
    for each in (model, stock):
        each.train().gradient_checkpointing_enable()
        for part in (*each.model.layers, each.model, each.lm_head, each):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        sharded = batches.gradients(each, each(**batch).loss)
        found.append({name: x.full_tensor() for name, x in sharded.items()})
    return *found, handle.stats


def on_a_rank(rank, folder, cases):
    return fsdp_on_a_rank(rank), trl_on_a_rank(rank, folder, cases)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("DPO", "experts"), ("GRPO", "lora")], id="two trainers"),
        pytest.param(
            [(kind, variant) for kind in runs.TRL_TRAINERS for variant in runs.VARIANTS],
            id="all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_ranks_under_fsdp2_and_ddp(tmp_path, cases):
    for rank, (fsdp, trained) in enumerate(run_on_ranks(on_a_rank, tmp_path, cases)):
        actual, expected, stats = fsdp
        batches.assert_close(actual, expected)
        assert stats.computed == (stats.given if rank else batches.unique_tokens(batches.ROWS))
        for actual, expected, stats in trained:
            runs.assert_same_updates(actual, expected)
            assert stats.computed < stats.real
