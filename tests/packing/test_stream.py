import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from packattn.bench.workloads import draw
from packattn.packing import Collator, PackedStream
from packattn.packing import pack as pack_at_once


def numbered(lengths):
    """Documents in which every token is different."""
    tokens = itertools.count()
    return [list(itertools.islice(tokens, length)) for length in lengths]


@pytest.mark.filterwarnings("ignore:overlong=")
@given(
    lengths=st.lists(st.integers(0, 24), max_size=60),
    buffer_size=st.integers(1, 20),
    algorithm=st.sampled_from(["lpfhp", "sequential"]),
    overlong=st.sampled_from(["drop", "truncate", "split"]),
)
def test_every_token_is_placed_once_or_counted_as_lost(lengths, buffer_size, algorithm, overlong):
    options = {"buffer_size": buffer_size, "algorithm": algorithm, "overlong": overlong}
    stream = PackedStream(numbered(lengths), 16, max_documents=4, **options)
    packs = list(stream)
    assert all(sum(map(len, pack)) <= 16 and 0 < len(pack) <= 4 for pack in packs)
    tokens = [token for pack in packs for document in pack for token in document]
    assert len(set(tokens)) == len(tokens) == sum(lengths) - stream.lost_tokens
    assert stream.lost_documents == (overlong == "drop") * sum(n > 16 for n in lengths)
    assert algorithm != "sequential" or tokens == sorted(tokens)


def test_an_endless_source_is_read_a_buffer_ahead_and_nothing_waits_for_ever():
    waiting, generator = set(), random.Random(0)

    def endless():
        for index in itertools.count():
            waiting.add(index)
            yield {"input_ids": [0] * generator.choice([10, 20, 30, 63]), "index": index}

    for pack in itertools.islice(PackedStream(endless(), 64, buffer_size=50), 2000):
        assert len(waiting) <= 50
        assert max(waiting) - min(waiting) <= 5 * 50
        waiting -= {example["index"] for example in pack}


def test_waiting_fills_packs_better_than_packing_each_buffer_alone():
    lengths = draw("r1", 3_000_000)
    packs = list(PackedStream([range(n) for n in lengths], 65_536, buffer_size=100))
    alone = [pack_at_once(lengths[i : i + 100], 65_536) for i in range(0, len(lengths), 100)]
    assert len(packs) < sum(map(len, alone))


def test_splitting_cuts_every_column():
    example = {"input_ids": [1, 2, 3, 4, 5], "completion_mask": [0, 0, 0, 0, 1], "source": "a"}
    stream = PackedStream([example], 3, overlong="split", algorithm="sequential")
    assert [Collator()(pack)["labels"].tolist() for pack in stream] == [[[-100] * 3], [[-100, 5]]]


def test_a_column_of_the_users_is_unpadded_and_cut_with_the_ids():
    example = {
        "input_ids": [0, 1, 2, 3],
        "attention_mask": [0, 1, 1, 1],
        "position_ids": [0, 0, 1, 2],
        "advantages": [0.0, 0.5, 1.5, 2.5],
    }
    parts = [
        part for (part,) in PackedStream([example], 2, overlong="split", algorithm="sequential")
    ]
    assert [part["advantages"].tolist() for part in parts] == [[0.5, 1.5], [2.5]]
    assert [part["position_ids"].tolist() for part in parts] == [[0, 1], [0]]


def test_padding_takes_no_room():
    padded = {"input_ids": [1, 2, 3] + [0] * 29, "attention_mask": [1] * 3 + [0] * 29}
    assert [len(pack) for pack in PackedStream([padded] * 3, 9)] == [3]
    (pack,) = PackedStream([padded | {"seq_lengths": [1, 2]}], 9)
    assert Collator()(pack)["cu_seq_lens_q"].tolist() == [0, 1, 3]


def test_images_reach_the_collator_and_are_never_cut_from_their_tokens():
    example = {"input_ids": [1, 2, 3], "pixel_values": [[0.5]]}
    (pack,) = PackedStream([example], 4)
    assert Collator()(pack)["pixel_values"].tolist() == [[0.5]]
    assert len(list(PackedStream([example | {"input_ids": [[1, 2, 3]]}] * 2, 4))) == 2
    with pytest.raises(ValueError, match="would not cut its pixel_values"):
        list(PackedStream([example], 2, overlong="split"))


def test_losses_are_never_silent():
    with pytest.raises(ValueError, match="example 1 has 5 tokens"):
        list(PackedStream(numbered([2, 5]), 4))
    with pytest.warns(UserWarning, match="lost 1 tokens of example 1"):
        list(PackedStream(numbered([2, 5]), 4, overlong="truncate"))


@pytest.mark.parametrize("from_datasets", [False, True])
def test_workers_do_not_repeat_documents(from_datasets):
    import datasets

    source = [{"input_ids": ids} for ids in numbered([3, 5, 2, 7] * 5)]
    if from_datasets:
        source = datasets.Dataset.from_list(source).to_iterable_dataset(num_shards=2)
    loader = DataLoader(
        PackedStream(source, 8), batch_size=None, collate_fn=Collator(), num_workers=2
    )
    assert sorted(t for batch in loader for t in batch["input_ids"][0].tolist()) == list(range(85))
