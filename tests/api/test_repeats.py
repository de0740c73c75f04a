"""A call that repeats an earlier one on its `Layout` skips the checks. No other call does."""

import pickle
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

import packattn
from packattn import Layout, api
from packattn.layout import known_calls

LENGTHS = [3, 5]


def inputs(tokens=8, heads=4):
    return [torch.randn(tokens, n, 8, requires_grad=True) for n in (heads, 2, 2)]


def results(leaves, layout, **options):
    out, lse = packattn.attention(*leaves, layout, return_lse=True, **options)
    return out, lse, torch.autograd.grad(out.sin().sum(), leaves)


@pytest.fixture
def used():
    layout = Layout.from_lengths(LENGTHS)
    packattn.attention(*inputs(), layout)
    return layout


def test_only_the_first_layer_is_checked_even_if_fsdp_rebuilds_the_layout():
    layout = Layout.from_segment_ids([1, 1, 0, 2, 2, 2, 0, 0])
    with mock.patch.object(api, "build_call", wraps=api.build_call) as build_call:
        for given in layout, layout, tree_map(lambda x: x, layout):
            leaves = inputs()
            found = results(leaves, given, window=(1, 0))
    assert build_call.call_count == 1
    copy = pickle.loads(pickle.dumps(layout))
    assert not known_calls(copy)
    torch.testing.assert_close(found, results(leaves, copy, window=(1, 0)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"scale": 2.0},
        {"window": (1, 0)},
        {"window": [1, 0]},
        {"softcap": 1.0},
        {"sinks": torch.ones(4)},
        {"cu_seqlens_k": (0, 6, 8)},
        {"backend": "reference"},
    ],
    ids=str,
)
def test_another_keyword_is_honoured(used, options):
    leaves = inputs()
    expected = results(leaves, Layout.from_lengths(LENGTHS), **options)
    for _ in range(2):
        torch.testing.assert_close(results(leaves, used, **options), expected, rtol=0, atol=0)


def test_a_tensor_is_read_again_and_dropout_is_drawn_again(used):
    leaves, slopes = inputs(), torch.ones(4, dtype=torch.float16)  # which a call has to convert
    before = packattn.attention(*leaves, used, alibi_slopes=slopes)
    assert not torch.equal(packattn.attention(*leaves, used, alibi_slopes=slopes.mul_(2)), before)
    assert not torch.equal(*(packattn.attention(*leaves, used, dropout_p=0.5) for _ in range(2)))


def test_shared_prefixes_stay_shared():
    leaves, layout = inputs(), Layout.from_groups([(3, [2, 3])])
    expected = packattn.reference_attention(*leaves, layout)
    for _ in range(2):
        torch.testing.assert_close(packattn.attention(*leaves, layout), expected)


def test_autocast_still_applies(used):
    with torch.autocast("cpu", torch.bfloat16):
        assert packattn.attention(*inputs(), used).dtype == torch.bfloat16


@pytest.mark.parametrize("index", range(3), ids=list("qkv"))
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:7], "tokens"),
        (torch.Tensor.double, "dtype"),
        (lambda x: x.to("meta"), "device"),
    ],
    ids=["shape", "dtype", "device"],
)
def test_other_inputs_are_checked(used, index, change, message):
    leaves = inputs()
    leaves[index] = change(leaves[index])
    with pytest.raises(ValueError, match=message):
        packattn.attention(*leaves, used)


def test_a_layout_that_outlives_its_batch_does_not_grow_for_ever(used):
    leaves = inputs()
    for step in range(100):
        packattn.attention(*leaves, used, scale=float(step))
    assert len(known_calls(used)) == 64
