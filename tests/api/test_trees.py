"""`from_tree` and `from_groups`. tests/contract/test_trees.py has the kernels' side."""

import itertools
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental import _config as shapes_config

import packattn
from examples.gpt import GPT
from packattn import Layout, compat, tree
from packattn.layout import segments_of
from tests.trees import Tree, group, random_tree

GROUPS = [(3, [2, 0, 1]), (0, [2]), (1, [])]


def test_positions_continue_from_the_prefix():
    assert Layout.from_groups(GROUPS).position_ids(10).tolist() == [0, 1, 2, 3, 4, 3, 0, 1, 0, 0]


def test_the_prefix_predicts_the_start_of_every_response():
    sources, targets = Layout.from_groups(GROUPS).target_indices()
    assert sources.tolist() == [0, 1, 2, 3, 2, 6]
    assert targets.tolist() == [1, 2, 3, 4, 5, 7]


@pytest.mark.parametrize("seed", range(30))
def test_positions_and_targets_are_those_of_each_path(seed):
    given = random_tree(seed, 14, lengths=(0, 0, 1, 2, 5))
    layout, pairs = given.layout(), set()
    for path in map(given.tokens_of, given.paths()):
        assert layout.position_ids()[path].tolist() == list(range(len(path)))
        pairs |= set(itertools.pairwise(path.tolist()))
    for segment in np.flatnonzero(given.bidirectional):  # those targets would be seen
        pairs -= set(itertools.pairwise(given.tokens_of([segment]).tolist()))
    sources, targets = (index.tolist() for index in layout.target_indices())
    assert list(zip(sources, targets, strict=True)) == sorted(pairs, key=lambda pair: pair[1])
    assert layout.lengths.tolist() == given.lengths


def test_groups_are_trees():
    as_tree = Layout.from_tree([3, 2, 0, 1, 0, 2, 1], [-1, 0, 0, 0, -1, 4, -1])
    assert torch.equal(segments_of(as_tree).tree, segments_of(Layout.from_groups(GROUPS)).tree)


@pytest.mark.parametrize("form", [iter, np.array, torch.tensor])
def test_any_form_of_the_arguments(form):
    given = random_tree(0)
    layout = Tree(*map(form, given)).layout()
    assert torch.equal(segments_of(layout).tree, segments_of(given.layout()).tree)


def test_a_tree_of_no_segments_is_all_padding():
    layout, q = Layout.from_tree([], [], bidirectional=[]), torch.ones(3, 1, 8)
    assert layout.position_ids(3).tolist() == [0, 0, 0]
    assert [len(index) for index in layout.target_indices()] == [0, 0]
    for backend in "torch", "reference":
        assert not packattn.attention(q, q, q, layout, backend=backend).any()


def test_survives_a_pickle_and_a_move():
    layout = random_tree(0).layout()
    copy = pickle.loads(pickle.dumps(layout))
    torch.testing.assert_close(segments_of(copy)[:4:3], segments_of(layout)[:4:3])
    table = segments_of(pickle.loads(pickle.dumps(layout.to("meta")))).tree
    assert (table.is_meta, table.shape) == (True, segments_of(layout).tree.shape)


def test_a_right_window_of_0_says_causal_as_in_flash_attn():
    layout = Tree([3, 4, 2], [-1, 0, 0], [True, False, True]).layout()
    q = torch.randn(9, 1, 8)
    expected = packattn.attention(q, q, q, layout, window=(5, -1))
    for found in (
        packattn.attention(q, q, q, layout, window=(5, 0)),
        packattn.attention(q, q, q, layout, window=(5, 0), causal=False),
        compat.varlen_attn(q, q, q, layout, layout, 7, 7, window_size=(5, 0)),
        compat.flash_attn_varlen_func(q, q, q, layout, layout, 7, 7, window_size=(5, 0)),
    ):
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (([1, 1, 1], [-1, 2, 0]), r"earlier segment.*parents\[1\] is 2"),
        (([1, 1], [-1, 1]), r"earlier segment.*parents\[1\] is 1"),
        (([1, 1], [-1, -2]), r"-1 for a root.*parents\[1\] is -2"),
        (([1] * 4, [-1, 0, 0, 1]), r"depth-first.*parents\[3\] is 1.*before segment 2"),
        (([1] * 4, [-1, 0, -1, 0]), r"depth-first.*parents\[3\] is 0.*before segment 2"),
        (([1, -3], [-1, 0]), r"lengths\[1\] is -3"),
        (([2**30] * 2, [-1, 0]), "add up to fewer than 2\\^31"),
        (([1, 2.5], [-1, 0]), r"lengths\[1\] is 2.5"),
        (([1, 1], [None, 0]), r"parents\[0\] is None"),
        (([1, 1], [-1]), "parents must have as many entries as lengths, 2, got 1"),
        (([[1, 1]], [-1, 0]), "lengths must have one dimension"),
        (([1, 1], [-1, 0], [True]), "bidirectional must have as many entries as lengths"),
        (([1, 1, 1], [-1, 0, 1], [0, 0, 2]), r"bidirectional\[2\] is 2"),
    ],
)
def test_a_bad_entry_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        Tree(*given).layout()


@pytest.mark.parametrize(
    "parent_of", [lambda i: i - 1, lambda i: min(i - 1, 0), lambda i: i - 2 + i % 2 if i else -1],
    ids=["chain", "star", "comb"],
)  # fmt: skip
@pytest.mark.parametrize("length", [0, 500_000])
def test_building_takes_steps_linear_in_the_segments(parent_of, length):
    def lines_run(segments):
        given, lines = Tree([length] * segments, list(map(parent_of, range(segments)))), []

        def trace(*_):
            lines.append(None)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            given.layout()
        finally:
            sys.settrace(previous)
        return len(lines)

    assert 1000 < lines_run(1000) <= 10 * lines_run(100)


@pytest.mark.parametrize("seed", range(20))
def test_the_splits_of_a_tree_hold_no_more_keys_than_it_has_tokens(seed):
    """The backward's grid and workspace are sized by this."""
    given = random_tree(seed, 200, lengths=(1, 1, 129, 700), roots=False)
    assert 0 < segments_of(given.layout()).tree[-1, tree.SPLIT_KEYS_BEFORE] <= given.tokens


def test_has_no_offsets_that_would_lose_the_prefix():
    with pytest.raises(ValueError, match="pass the Layout itself"):
        Layout.from_groups(GROUPS).cu_seqlens  # noqa: B018


@pytest.mark.parametrize("group", [(3, 2), (3, [1.5]), (-1, [2]), (3, [2, -2]), 5])
def test_a_bad_group_is_named(group):
    with pytest.raises(ValueError, match=r"groups\[1\]"):
        Layout.from_groups([(1, [1]), group])


@pytest.mark.parametrize(
    "option",
    [
        {"causal": False},
        {"alibi_slopes": torch.ones(7, 1)},  # a row for each segment, and not for each root
        {"cu_seqlens_k": [0] * 8},
    ],
)
def test_what_cannot_be_shared_is_refused(option):
    q = torch.zeros(9, 1, 8)
    with pytest.raises(ValueError, match=next(iter(option))):
        packattn.attention(q, q, q, Layout.from_groups(GROUPS), **option)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@shapes_config.patch(use_duck_shape=False)  # or sizes that are equal by chance must stay so
def test_compiles_whole_and_once(backend):
    def attend(q, layout, slopes, attention=packattn.attention):
        return attention(q, q, q, layout, window=(9, -1), alibi_slopes=slopes)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    for seed, segments in enumerate([9, 9, 30, 5]):
        given = random_tree(seed, segments) + group(3, [2])
        q = torch.randn(given.tokens, 2, 8, dtype=torch.float64, requires_grad=True)
        inputs = q, given.layout(), torch.rand(given.parents.count(-1), 2)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            ours = compiled(*inputs)
        dense = attend(*inputs, packattn.reference_attention)
        torch.testing.assert_close(
            [ours, *torch.autograd.grad(ours, q, q)], [dense, *torch.autograd.grad(dense, q, q)]
        )


def test_a_model_learns_the_same_from_1024_tokens_as_from_4608():
    torch.manual_seed(0)
    model = GPT(vocabulary=50, width=32, heads=2, layers=2, positions=576).double()
    prompt, responses = torch.randint(50, (512,)), torch.randint(50, (8, 64))

    repeated = torch.cat([prompt.expand(8, -1), responses], 1)
    logits = model(repeated, torch.arange(576))
    expected = F.cross_entropy(logits[:, 511:-1].flatten(0, 1), responses.flatten())

    layout = Layout.from_groups([(512, [64] * 8)])
    tokens = torch.cat([prompt, responses.flatten()])
    with packattn.packed(layout):
        logits = model(tokens[None], layout.position_ids())[0]
    sources, targets = layout.target_indices()
    answers = targets >= 512
    loss = F.cross_entropy(logits[sources[answers]], tokens[targets[answers]])

    assert (len(tokens), repeated.numel()) == (1024, 4608)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(loss, parameters)],
        [expected, *torch.autograd.grad(expected, parameters)],
    )
