import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packattn.bench.workloads import draw
from packattn.packing import PackedBatchSampler

LENGTHS = draw("sst2", 1000)
INDICES = range(len(LENGTHS))


def on_each_rank(lengths, capacity, world_size, **options):
    return [
        PackedBatchSampler(lengths, capacity, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def unbroken(epoch):
    sampler = PackedBatchSampler(LENGTHS, 100)
    sampler.set_epoch(epoch)
    return list(sampler)


@given(
    lengths=st.lists(st.integers(0, 16), max_size=80),
    world_size=st.integers(1, 4),
    rows=st.integers(1, 3),
    algorithm=st.sampled_from(["best", "sequential"]),
)
def test_each_document_appears_once_in_equal_steps(lengths, world_size, rows, algorithm):
    samplers = on_each_rank(lengths, 16, world_size, rows=rows, algorithm=algorithm)
    steps = len(samplers[0])
    for epoch in range(2):
        batches = []
        for sampler in samplers:
            sampler.set_epoch(epoch)
            assert len(sampler) == len(list(sampler)) == steps
            batches += sampler
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        assert all(sum(lengths[index] for index in batch) <= 16 * rows for batch in batches)
        assert batches.count([]) < world_size


@pytest.mark.parametrize(("lengths", "steps"), [([8, 8, 8], 2), ([8], 1)])
def test_a_rank_that_runs_short_gets_an_empty_batch(lengths, steps):
    first, second = map(list, on_each_rank(lengths, 8, 2))
    assert len(first) == len(second) == steps
    assert (first + second).count([]) == 1


def test_the_length_is_not_an_estimate():
    assert len(PackedBatchSampler([3, 2], 4096)) == 1


@pytest.mark.parametrize("seed", range(8))
def test_like_packs_share_a_step(seed):
    first, second = on_each_rank([8192] * 2 + [128] * 128, 8192, 2, seed=seed)
    assert sorted(zip(map(len, first), map(len, second), strict=True)) == [(1, 1), (64, 64)]


def test_no_rank_always_gets_the_dearer_pack():
    lengths = draw("wikipedia", 200_000)
    costs = [
        [sum(lengths[index] ** 2 for index in batch) for batch in sampler]
        for sampler in on_each_rank(lengths, 1024, 2)
    ]
    dearer = [a > b for a, b in zip(*costs, strict=True) if a != b]
    assert 0.25 < sum(dearer) / len(dearer) < 0.75


def test_epochs_differ_and_repeat():
    assert unbroken(0) != unbroken(1) == unbroken(1)


def test_sequential_keeps_the_order_across_ranks():
    samplers = on_each_rank([2, 7, 3, 6, 9], 9, 2, algorithm="sequential")
    assert list(map(list, samplers)) == [[[0, 1], [4]], [[2, 3], []]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_resuming_gives_the_packs_of_an_unbroken_run(kind, workers):
    def build():
        sampler = PackedBatchSampler(LENGTHS, 100)
        return sampler, kind(INDICES, batch_sampler=sampler, collate_fn=list, num_workers=workers)

    sampler, loader = build()
    sampler.set_epoch(1)
    batches = iter(loader)
    seen = [next(batches) for _ in range(3)]
    if kind is DataLoader:
        state = json.loads(json.dumps(sampler.state_dict(steps=3 if workers else None)))
    else:
        state = loader.state_dict()

    sampler, loader = build()
    (sampler if kind is DataLoader else loader).load_state_dict(state)
    for epoch in (1, 2):
        sampler.set_epoch(epoch)
        seen += loader
    assert seen == unbroken(1) + unbroken(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_after_a_whole_epoch(workers):
    def build():
        sampler = PackedBatchSampler(LENGTHS, 100)
        options = {"batch_sampler": sampler, "collate_fn": list, "num_workers": workers}
        return sampler, StatefulDataLoader(INDICES, **options)

    _, loader = build()
    assert list(loader) == unbroken(0)
    sampler, resumed = build()
    resumed.load_state_dict(loader.state_dict())
    sampler.set_epoch(1)
    assert list(resumed) == unbroken(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "other packs"),
        ({"capacity": 90}, "other packs"),
        ({"lengths": LENGTHS[::-1]}, "other packs"),
        ({"world_size": 2, "seed": 1}, "other packs"),
    ],
)
def test_a_state_for_other_packs_is_refused(changes, message):
    options = {"lengths": LENGTHS, "capacity": 100}
    state = PackedBatchSampler(**options).state_dict()
    with pytest.raises(ValueError, match=message):
        PackedBatchSampler(**options | changes).load_state_dict(state)
    with pytest.raises(ValueError, match="version 3"):
        PackedBatchSampler(**options).load_state_dict(state | {"version": 3})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"overlong": "split"}, "cannot split"),
        ({}, "longer than the capacity"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        PackedBatchSampler([9], 8, **options)
