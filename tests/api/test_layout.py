import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packattn import Layout


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([5, 6, 7, 8], [0, 4]),
        ([7, 8, 0, 1, 2], [0, 2, 5]),
        ([2, 3, 4, 2, 3], [0, 3, 5]),
        ([0, 1, 0, 0, 1], [0, 2, 3, 5]),
        ([0, 1, 5, 6], [0, 2, 4]),
        ([[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]], [0, 3, 5, 7, 10]),
        ([[0, 1], [2, 3]], [0, 2, 4]),
        ([], [0]),
    ],
)
def test_boundaries_from_position_ids(ids, offsets):
    assert Layout.from_position_ids(ids).cu_seqlens.tolist() == offsets


def test_positions_on_several_axes_are_refused():
    with pytest.raises(ValueError, match=r"position_ids must be .* \[3, 1, 4\].*from_lengths"):
        Layout.from_position_ids(torch.arange(4).expand(3, 1, 4))


def test_segment_ids_are_not_summed_like_a_mask():
    layout = Layout.from_segment_ids([[1, 1, 2, 2, 2, 0]])
    assert layout.lengths.tolist() == [2, 3]
    assert layout.position_ids().tolist() == [[0, 1, 0, 1, 2, 0]]


@given(st.lists(st.lists(st.integers(0, 2), min_size=5, max_size=5), min_size=1, max_size=3))
def test_segment_ids_match_a_plain_loop(rows):
    expected = [[0] * 5 for _ in rows]
    for row, positions in zip(rows, expected, strict=True):
        for i in range(1, 5):
            positions[i] = positions[i - 1] + 1 if row[i] and row[i] == row[i - 1] else 0
    for bound in None, 15:
        layout = Layout.from_segment_ids(rows, max_documents=bound)
        assert layout.position_ids().tolist() == expected
        assert layout.lengths.sum() == np.count_nonzero(rows)


@given(st.lists(st.integers(1, 5), max_size=6))
def test_lengths_survive_a_trip_through_positions(lengths):
    positions = Layout.from_lengths(lengths).position_ids()
    assert Layout.from_position_ids(positions).lengths.tolist() == lengths
    bounded = Layout.from_position_ids(positions, max_documents=6)
    assert bounded.lengths.tolist() == lengths + [0] * (6 - len(lengths))


@pytest.mark.parametrize("build", [Layout.from_position_ids, Layout.from_segment_ids])
def test_too_many_documents_for_the_bound(build):
    with pytest.raises(ValueError, match="more than max_documents=2"):
        build([3, 2, 1], max_documents=2)


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, torch.tensor])
def test_any_sequence_of_lengths(kind):
    assert Layout.from_lengths(kind([2, 0, 1])).cu_seqlens.tolist() == [0, 2, 2, 3]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, -1], r"lengths\[1\] is -1"),
        ([1.5], r"lengths\[0\] is 1.5"),
        ([[1, 2]], "one dimension"),
        ([2**30, 2**30], "fewer than 2\\^31"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(ValueError, match=message):
        Layout.from_lengths(lengths)


def test_a_layout_owns_its_tensors():
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32)
    layout = Layout.from_cu_seqlens(offsets)
    offsets[1] = 1
    layout.cu_seqlens[1] = 2
    assert layout.cu_seqlens.tolist() == [0, 3, 8]
    with pytest.raises(AttributeError, match="immutable"):
        layout._segments = None


def test_validate_names_the_entry():
    with pytest.raises(ValueError, match=r"cu_seqlens\[2\] is 8"):
        Layout.from_lengths([3, 5]).validate(7)


@pytest.mark.parametrize(
    "layout", [Layout.from_segment_ids([[1, 0, 2, 2]]), Layout.from_groups([(2, [1, 3])])], ids=repr
)
def test_a_layout_crosses_to_a_data_loader_worker(layout):
    copy = pickle.loads(pickle.dumps(layout))
    assert torch.equal(copy.position_ids(), layout.position_ids())
    assert torch.equal(copy.lengths, layout.lengths)
