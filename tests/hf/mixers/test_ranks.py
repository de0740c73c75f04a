"""Hybrid models on two ranks whose documents make different numbers of batches."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from packattn import parallel
from packattn.hf import UnsupportedError
from packattn.hf.mixers import layers
from packattn.packing import Collator
from tests.hf import judge, tiny
from tests.hf.mixers import hybrids
from tests.ranks import run_on_ranks

SHARES = hybrids.DOCUMENTS[:1], hybrids.DOCUMENTS[1:]


def step(rank):
    model, mesh = hybrids.model("lfm2"), init_device_mesh("cpu", (2,))
    with pytest.raises(UnsupportedError, match="need whole documents"):
        model(**parallel.split_batch(Collator()(hybrids.DOCUMENTS)))
    for name in layers.mixers_of(model).kinds:
        fully_shard(model.get_submodule(name).in_proj, mesh=mesh)
    fully_shard(model, mesh=mesh)(**Collator()(SHARES[rank])).loss.backward()
    return torch.cat([x.grad.full_tensor().flatten() for x in model.parameters()])


def test_fsdp_inside_a_mixer_and_a_split_pack():
    eager = hybrids.model("lfm2", "eager")
    loss = 0
    for documents in SHARES:
        targets = sum(len(ids) - 1 for ids in documents)
        for ids in (ids[None] for ids in documents if len(ids) > 1):
            loss += eager(ids, labels=ids).loss * (ids.numel() - 1) / targets / 2
    expected = tiny.gradient(eager, loss)
    for gradient in run_on_ranks(step):
        judge.compare(gradient, expected, "the gradients")
