"""A run is killed at random points, and resumes from its stored state on other numbers of ranks."""

import io
import itertools
import json
import random

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packattn.bench.workloads import draw
from packattn.packing import PackedBatchSampler, PackedStream

LENGTHS = draw("sst2", 4000)
ROWS = [{"input_ids": [index] * length} for index, length in enumerate(LENGTHS)]
EVERY_DOCUMENT = list(range(len(ROWS)))
RUNS = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), max_size=4)  # ranks and steps

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def killed_and_resumed(build, runs, store=stored):
    """The batches of one epoch. Each run builds its ranks anew, and gets rank 0's last state."""
    state, batches = None, []
    for world_size, steps in runs:
        loaders, taken = [build(rank, world_size) for rank in range(world_size)], []
        for loader in loaders:
            if state is not None:
                loader.load_state_dict(store(state))
            taken.append(list(itertools.islice(loader, steps)))
        assert len(set(map(len, taken))) == 1
        batches += [batch for step in zip(*taken, strict=True) for batch in step]
        state = loaders[0].state_dict()
    return batches


def documents(batches):
    return sorted(row["input_ids"][0] for batch in batches for row in batch)


def as_json(state):
    return json.loads(json.dumps(state))


def stream_of(source, **options):
    options = {"capacity": 100, "buffer_size": 16} | options
    return lambda rank=0, ranks=1: PackedStream(source(), rank=rank, world_size=ranks, **options)


def table(shards=4):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=shards)


class Counted:
    """A source that can only be replayed. It counts the examples that are read from any copy."""

    reads = 0

    def __iter__(self):
        for row in ROWS:
            Counted.reads += 1
            yield row


class Stateful:
    def __init__(self, rows=ROWS):
        self.rows, self.start, self.next = rows, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        for row in self.rows[self.next :]:
            Counted.reads += 1
            self.next += 1
            yield row

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


def counted(row):
    Counted.reads += 1
    return row


SOURCES = {
    "list": lambda: ROWS,
    "generator": lambda: iter(ROWS),
    "stateful": Stateful,
    "table": lambda: datasets.Dataset.from_list(ROWS),
    "iterable table": table,
    "shuffled": lambda: table().shuffle(seed=0, buffer_size=30).map(dict),
    "mapped": lambda: table().map(dict, batched=True, batch_size=7).filter(bool),
    "joined": lambda: datasets.concatenate_datasets([table(1).take(50), table(1).skip(50)]),
}


@given(runs=RUNS, rows=st.lists(st.integers(1, 3), min_size=5, max_size=5), in_order=st.booleans())
def test_a_sampler_sees_each_document_once(runs, rows, in_order):
    def build(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "rows": rows[ranks]}
        algorithm = "sequential" if in_order else "lpfhp"
        return PackedBatchSampler(LENGTHS, 100, algorithm=algorithm, **options)

    seen = [*itertools.chain(*killed_and_resumed(build, [*runs, (3, None)], as_json))]
    assert (seen if in_order else sorted(seen)) == EVERY_DOCUMENT


def test_a_resumed_sampler_counts_on_and_then_deals_whole_epochs():
    four, three, fresh = (PackedBatchSampler(LENGTHS, 100, world_size=n) for n in (4, 3, 3))
    three.load_state_dict(four.state_dict(steps=5))
    assert len(three) == 5 + -(-(len(three.packs) - 20) // 3) == 5 + len(list(three))
    assert three.state_dict()["version"] == 2
    with pytest.raises(ValueError, match="steps must be at least 5"):
        three.state_dict(steps=2)
    assert list(three) == list(fresh)
    assert three.state_dict() == fresh.state_dict()


@pytest.mark.filterwarnings("ignore:overlong=")
@given(
    runs=RUNS,
    lengths=st.lists(st.integers(0, 40), max_size=60),
    buffer_size=st.integers(1, 12),
    algorithm=st.sampled_from(["lpfhp", "sequential"]),
    overlong=st.sampled_from(["drop", "truncate", "split"]),
    source=st.sampled_from([iter, list, Stateful]),
)
def test_a_stream_yields_each_token_once(runs, lengths, buffer_size, algorithm, overlong, source):
    tokens = itertools.count()
    rows = [list(itertools.islice(tokens, length)) for length in lengths]
    options = {"buffer_size": buffer_size, "algorithm": algorithm, "overlong": overlong}
    build = stream_of(lambda: source(rows), capacity=16, **options)
    resumed = killed_and_resumed(build, [*runs, (3, None)], as_json)
    assert sorted(itertools.chain(*resumed)) == sorted(itertools.chain(*build()))
    on_two_ranks = [(2, steps) for _, steps in runs] + [(2, None)]
    assert killed_and_resumed(build, on_two_ranks) == killed_and_resumed(build, [(2, None)])


@pytest.mark.parametrize("source", SOURCES)
def test_each_kind_of_source_resumes_as_if_unbroken(source):
    build, steps = stream_of(SOURCES[source]), random.Random(source).choices(range(9), k=4)
    batches = killed_and_resumed(build, [*((1, count) for count in steps), (1, None)])
    assert batches == list(build())
    assert documents(batches) == EVERY_DOCUMENT


@pytest.mark.parametrize(
    ("source", "replays"),
    [(Stateful, False), (lambda: table().map(counted), False), (Counted, True)],
)
def test_only_a_source_with_no_state_is_replayed(source, replays):
    first, second = stream_of(source)(), stream_of(source)()
    Counted.reads = 0
    list(itertools.islice(first, 20))
    before = Counted.reads
    second.load_state_dict(first.state_dict())
    list(second)
    assert Counted.reads - len(ROWS) in ([before] if replays else [0, 1])  # 1 checks the data
    assert documents(second) == EVERY_DOCUMENT  # a second pass is a whole one


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["sampler", "list", "iterable table", "shuffled"])
def test_a_loader_resumes_from_4_ranks_to_3(kind, workers):
    def build(rank, ranks):
        if kind == "sampler":
            sampler = PackedBatchSampler(LENGTHS, 100, rank=rank, world_size=ranks)
            data = {"dataset": ROWS, "batch_sampler": sampler}
        else:
            data = {"dataset": stream_of(SOURCES[kind])(rank, ranks), "batch_size": None}
        return StatefulDataLoader(**data, collate_fn=list, num_workers=workers)

    first, second = random.Random(f"{kind}{workers}").choices(range(1, 6), k=2)
    runs = [(4, first), (3, second), (3, None)]
    assert documents(killed_and_resumed(build, runs)) == EVERY_DOCUMENT


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [5, None])
def test_epochs_follow_a_resume(workers, steps):
    def build():
        stream = stream_of(table)()
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return stream, StatefulDataLoader(stream, batch_size=None, collate_fn=list, **options)

    def epochs(stream, loader, *numbers):
        return [batch for epoch in numbers for batch in stream.set_epoch(epoch) or loader]

    (stream, loader), (resumed_stream, resumed) = build(), build()
    stream.set_epoch(1)
    seen = list(itertools.islice(loader, steps))
    resumed.load_state_dict(stored(loader.state_dict()))
    seen += epochs(resumed_stream, resumed, *([1, 2] if steps else [2]))
    assert seen == epochs(*build(), 1, 2) != epochs(*build(), 1, 1)
    assert documents(seen) == sorted(EVERY_DOCUMENT * 2)


def test_the_source_keeps_its_own_epoch_unless_the_stream_is_given_one():
    source = table()
    source.set_epoch(3)
    stream, resumed = PackedStream(source, 100, buffer_size=16), stream_of(table)()
    seen = list(itertools.islice(stream, 9))
    resumed.load_state_dict(stream.state_dict())
    assert documents(seen + list(resumed)) == EVERY_DOCUMENT
    stream.set_epoch(0)
    assert list(stream) == list(stream_of(table)())


def test_reading_a_data_set_that_shares_the_sources_stages_moves_nothing():
    whole = table()
    stream, resumed = (stream_of(lambda: whole.skip(4))() for _ in range(2))
    packs = iter(stream)
    seen = list(itertools.islice(packs, 3))
    list(whole.take(4))
    seen += itertools.islice(packs, 12)
    resumed.load_state_dict(stream.state_dict())
    assert documents(seen + list(resumed)) == EVERY_DOCUMENT[4:]


def test_an_epoch_that_is_begun_again_rewinds_a_source_with_a_cursor():
    class Cursor(Stateful):
        def __iter__(self):
            self.start = self.start or self.next
            return super().__iter__()

        def load_state_dict(self, state):
            self.start = self.next = state["next"]

    stream = stream_of(Cursor)()
    stream.set_epoch(1)
    next(iter(stream))
    assert documents(stream) == EVERY_DOCUMENT
    stream = stream_of(lambda: iter(ROWS))()
    stream.set_epoch(1)
    next(iter(stream))
    with pytest.raises(ValueError, match="an iterator that cannot start again"):
        next(iter(stream))


def test_a_state_taken_after_the_source_failed_loses_nothing():
    def failing():
        yield from ROWS[:70]
        raise OSError

    stream, resumed, seen = stream_of(failing)(), stream_of(lambda: ROWS)(), []
    with pytest.raises(OSError):  # noqa: PT011
        seen.extend(stream)
    resumed.load_state_dict(stream.state_dict())
    assert documents(seen + list(resumed)) == EVERY_DOCUMENT


def test_a_resume_that_would_lose_documents_is_refused():
    stream = stream_of(lambda: iter(ROWS))()
    next(iter(stream))
    state = stream.state_dict()
    with pytest.raises(ValueError, match="capacity=100, and cannot resume with 90"):
        stream_of(list, capacity=90)().load_state_dict(state)
    with pytest.raises(ValueError, match="got version 2"):
        stream.load_state_dict(state | {"version": 2})
    for other in (iter(ROWS[::-1]), iter(ROWS[:5]), ROWS[::-1]):
        (resumed := PackedStream(other, 100)).load_state_dict(state)
        with pytest.raises(ValueError, match="first 16 examples are not those"):
            list(resumed)
    (resumed := PackedStream(ROWS, 100)).load_state_dict(state)
    batches = iter(DataLoader(resumed, batch_size=None, num_workers=2))
    with pytest.raises(ValueError, match="cannot resume in worker 0 of 2"):
        next(batches)
    batches._shutdown_workers()  # the garbage collector would wait 5 s for each


def test_the_main_process_gives_no_stale_state_for_its_workers():
    stream = PackedStream(ROWS, 100)
    next(iter(DataLoader(stream, batch_size=None, num_workers=1)))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        stream.state_dict()


def test_a_streams_packs_of_like_cost_share_a_step():
    rows = [[0] * length for length in [64] * 2 + [4] * 32]
    first, second = (PackedStream(rows, 64, rank=rank, world_size=2) for rank in range(2))
    assert sorted(zip(map(len, first), map(len, second), strict=True)) == [(1, 1), (16, 16)]
