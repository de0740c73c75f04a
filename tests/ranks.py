"""Runs a function in real processes that are joined by gloo."""

import datetime
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run_on_ranks(function, *arguments, world_size=2):
    """What `function(rank, *arguments)` returns on each rank. It must be defined in a module."""
    with tempfile.TemporaryDirectory() as folder:
        mp.set_forkserver_preload(["packattn.hf.trainer"])  # imported once, for every rank
        job = world_size, Path(folder), function, arguments
        mp.start_processes(_main, job, nprocs=world_size, start_method="forkserver")
        return [
            torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world_size)
        ]


def set_torchrun_variables(rank, ranks=2):
    """`Trainer` finds its place by these."""
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in places.items()}, MASTER_ADDR="localhost")


def _main(rank, world_size, folder, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=180),  # a hang is a failure
    )
    torch.save(function(rank, *arguments), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
