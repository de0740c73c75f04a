import itertools
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packattn.bench.workloads import draw
from packattn.packing import pack
from packattn.packing.files.histogram import read_histogram
from packattn.packing.planning import best

ALGORITHMS = ["best", "lpfhp", "spfhp", "nnlshp", "sequential"]


def best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((capacity if room is None else room) - length)
    return len(rooms)


def fewest_packs(lengths, capacity, most):
    """By trying every subset."""
    fewest = [0]
    for subset in range(1, 1 << len(lengths)):
        options = []
        for index, length in enumerate(lengths):
            if subset >> index & 1:
                for packs, used, count in fewest[subset ^ 1 << index] or [(0, capacity + 1, 0)]:
                    if used + length <= capacity and count < most:
                        options.append((packs, used + length, count + 1))
                    options.append((packs + 1, length, 1))
        least = min(options)[0]
        fewest.append({option for option in options if option[0] == least})
    return min(fewest[-1])[0]


def check(packs, lengths, capacity, most=None):
    placed = Counter()
    for index, documents in enumerate(packs):
        spans = packs.spans(index)
        assert documents == [document for document, _, _ in spans]
        assert 0 < len(spans) <= (most or len(spans))
        assert sum(stop - start for _, start, stop in spans) <= capacity
        for document, start, stop in spans:
            assert 0 <= start <= stop <= lengths[document]
            placed.update((document, token) for token in range(start, stop))
    assert set(placed.values()) <= {1}
    assert len(placed) == packs.tokens == sum(lengths) - packs.lost_tokens
    assert len(set(itertools.chain(*packs))) == len(lengths) - packs.lost_documents
    assert packs.lower_bound <= len(packs)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(
    lengths=st.lists(st.integers(0, 45), max_size=60),
    capacity=st.integers(1, 40),
    most=st.sampled_from([None, 1, 2, 3]),
    overlong=st.sampled_from(["drop", "truncate", "split"]),
)
def test_every_token_is_placed_once_or_counted_as_lost(
    algorithm, lengths, capacity, most, overlong
):
    packs = pack(lengths, capacity, algorithm=algorithm, max_documents=most, overlong=overlong)
    check(packs, lengths, capacity, most)
    over = [length for length in lengths if length > capacity]
    lost = {"drop": sum(over), "truncate": sum(over) - capacity * len(over), "split": 0}
    assert (packs.overlong_documents, packs.lost_tokens) == (len(over), lost[overlong])


@given(st.lists(st.integers(0, 100), max_size=150), st.integers(100, 260))
def test_lpfhp_is_best_fit_decreasing_and_best_is_no_worse(lengths, capacity):
    expected = best_fit_decreasing(lengths, capacity)
    assert len(pack(lengths, capacity, algorithm="lpfhp")) == expected
    packs = pack(lengths, capacity)
    check(packs, lengths, capacity)
    assert len(packs) <= expected


@settings(max_examples=150)
@given(st.lists(st.integers(4, 21), min_size=1, max_size=8), st.sampled_from([2, 3, 8]))
def test_the_bound_never_passes_the_true_minimum(lengths, most):
    packs = pack(lengths, 30, max_documents=most)
    assert packs.lower_bound <= fewest_packs(lengths, 30, most) <= len(packs)


@pytest.mark.parametrize(("capacity", "most"), [(60, None), (60, 3), (97, 3), (97, None)])
def test_the_bound_is_that_of_the_program_over_every_pattern(capacity, most):
    from scipy.optimize import linprog

    sizes, counts = [13, 17, 22, 28, 34, 41], [900, 1300, 700, 2100, 500, 1700]
    patterns = [
        pattern
        for pattern in itertools.product(range(8), repeat=len(sizes))
        if np.dot(pattern, sizes) <= capacity and sum(pattern) <= (most or 8)
    ]
    optimum = linprog(np.ones(len(patterns)), -np.array(patterns).T, -np.array(counts)).fun
    packs = pack(np.repeat(sizes, counts), capacity, max_documents=most)
    assert packs.lower_bound == len(packs) == np.ceil(optimum - 1e-6)


def test_best_finds_a_hidden_perfect_packing():
    generator = np.random.default_rng(0)
    a, b = generator.integers(55, 75, (2, 2000))
    lengths = np.concatenate([a, b, 200 - a - b])
    assert len(pack(lengths, 200, algorithm="lpfhp")) > 2100
    packs = pack(lengths, 200)
    check(packs, lengths, 200)
    assert len(packs) == packs.lower_bound == 2000


def test_a_large_capacity_is_planned_in_coarser_units():
    lengths = np.random.default_rng(0).integers(20_000, 40_000, 3000)
    packs = pack(lengths, 81_920)
    assert sorted(itertools.chain(*packs)) == list(range(3000))
    assert max(lengths[documents].sum() for documents in packs) <= 81_920
    assert len(packs) < 0.95 * len(pack(lengths, 81_920, algorithm="lpfhp"))


def test_a_limit_on_documents_does_not_strand_the_short_ones():
    lengths = draw("r1", 5_000_000)
    packs = pack(lengths, 131_072, max_documents=56)
    assert max(map(len, packs)) <= 56
    assert len(packs) <= packs.lower_bound + 1
    assert len(pack(lengths, 131_072, max_documents=56, algorithm="lpfhp")) > 1.2 * len(packs)


@pytest.mark.parametrize("work", [0, 10**5, 10**7, 10**8])
def test_any_budget_gives_a_sound_answer(monkeypatch, work):
    for name in ("_SUBSET_SUM_WORK", "_SPREADING_WORK", "_PROGRAM_WORK"):
        monkeypatch.setattr(best, name, work)
    lengths = draw("squad", 100_000)
    packs = pack(lengths, 384, max_documents=3)
    check(packs, lengths, 384, 3)
    assert len(packs) <= len(pack(lengths, 384, max_documents=3, algorithm="lpfhp"))


def test_the_clock_plays_no_part(monkeypatch):
    lengths = draw("squad", 300_000)
    expected = list(pack(lengths, 384))
    hours = itertools.count(step=3600)
    for clock in ("time", "monotonic", "perf_counter", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    assert list(pack(lengths, 384)) == expected


def test_the_seed_shuffles_packs_and_documents_of_equal_length():
    lengths = [7] * 50 + [3] * 50 + [10] * 50
    first, again, other = (list(pack(lengths, 10, seed=seed)) for seed in (1, 1, 2))
    assert first == again
    assert list(map(len, first)) != list(map(len, other))
    assert sorted(first) != sorted(other)


def test_overlong_documents():
    with pytest.raises(ValueError, match=r"1 of 2 documents .* document 0, with 10 tokens"):
        pack([10, 2], 4)
    dropped, cut = pack([10, 2], 4, overlong="drop"), pack([10, 2], 4, overlong="truncate")
    assert (list(dropped), dropped.lost_documents, dropped.lost_tokens) == ([[1]], 1, 10)
    assert (len(cut), cut.lost_documents, cut.lost_tokens) == (2, 0, 6)
    split = pack([11], 4, overlong="split", algorithm="sequential")
    assert [split.spans(i) for i in range(len(split))] == [[(0, 0, 4)], [(0, 4, 8)], [(0, 8, 11)]]


def test_sequential_keeps_the_order():
    assert list(pack([2, 7, 3, 6], 9, algorithm="sequential", seed=5)) == [[0, 1], [2, 3]]


def test_packs_are_a_sequence_with_figures():
    lengths = np.array([2, 7, 3, 4])
    packs = pack(lengths, 10, algorithm="sequential")
    lengths[:] = 0
    assert (packs[-1], packs[:1], packs.spans(0)) == ([2, 3], [[0, 1]], [(0, 0, 2), (1, 0, 7)])
    assert (packs.efficiency, packs.packing_factor, packs.lower_bound) == (0.8, 2, 2)
    with pytest.raises(IndexError, match="2 packs"):
        packs[2]


@pytest.mark.parametrize("convert", [tuple, iter, torch.tensor, np.uint8, np.uint64])
def test_lengths_of_any_type(convert):
    assert list(pack(convert([200, 100, 250, 5]), 300)) == list(pack([200, 100, 250, 5], 300))


def test_lengths_near_the_limit_do_not_overflow():
    packs = pack(np.array([2**31 - 1, 2**30, 2**30 - 1, 2**30], np.int32), 2**31 - 1)
    assert (len(packs), packs.tokens) == (3, 5 * 2**30 - 2)


@pytest.mark.parametrize(
    ("lengths", "capacity", "options", "message"),
    [
        ([3, -1], 8, {}, r"lengths\[1\] is -1"),
        ([3, 1.5], 8, {}, r"lengths\[1\] is 1.5"),
        ([3, None], 8, {}, r"lengths\[1\] is None"),
        ([[1, 2], [3]], 8, {}, "one integer for each document"),
        ({3: 2}, 8, {}, "got dict"),
        ([3], 0, {}, "capacity must be at least 1, got 0"),
        ([3], 8.0, {}, "capacity must be an integer"),
        ([3], 8, {"max_documents": 0}, "max_documents must be at least 1"),
        ([3], 8, {"algorithm": "bfd"}, "algorithm must be one of"),
        ([3], 8, {"overlong": "wrap"}, "overlong must be one of"),
        ([3], 8, {"seed": -1}, "seed must be at least 0"),
        ([3], 8, {"algorithm": "nnlshp", "max_documents": 4}, "at most 3 documents"),
        ([3], 4096, {"algorithm": "nnlshp"}, "capacity of at most"),
    ],
)
def test_bad_input_is_named(lengths, capacity, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pack(lengths, capacity, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "most", "wikipedia", "squad"),
    [
        ("spfhp", 2, 10_101_683, 45_335),
        ("spfhp", 3, 9_094_695, 40_711),
        ("spfhp", None, 8_166_708, 40_711),
        ("nnlshp", 3, 8_155_057, 40_778),
        ("lpfhp", 3, 9_090_154, 40_631),
        ("lpfhp", None, 8_138_483, 40_631),
        ("best", None, 8_135_727, 40_195),
    ],
)
def test_the_histograms_of_krell_et_al(algorithm, most, wikipedia, squad):
    """The counts are those of the authors' code, and the last row is the proved minimum."""
    cases = [("wikipedia_bert_512", 512, wikipedia), ("squad11_bert_384", 384, squad)]
    for name, capacity, expected in cases:
        path = Path(os.environ.get("PACKATTN_LENGTHS", ""), f"{name}.csv")
        if not path.exists():
            pytest.skip(f"set PACKATTN_LENGTHS to a folder that holds {path.name}")
        histogram = read_histogram(path)
        lengths = np.repeat(list(histogram), list(histogram.values()))
        packs = pack(lengths, capacity, algorithm=algorithm, max_documents=most)
        assert abs(len(packs) - expected) <= (expected // 1000 if algorithm == "nnlshp" else 0)
        assert algorithm != "best" or packs.lower_bound == expected
