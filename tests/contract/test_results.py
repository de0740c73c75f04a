"""Outputs and gradients against float64, over lengths, dtypes and head shapes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packattn import Layout
from packattn.backend_checks import accuracy, counting, isolation
from packattn.backend_checks.config import Inputs
from tests.contract.helpers import VARIANTS, cut, matches_reference, probe

EDGES = [size + step for size in (16, 32, 64, 128) for step in (-1, 0, 1)]


def test_documents_do_not_mix(config):
    assert probe(config, [0, 3, 5], 5) == [0, 0.5, 1, 3, 3.5]


@pytest.mark.parametrize("causal", [True, False])
def test_partial_tiles(target, causal):
    layout = Layout.from_lengths([1, 63, 64, 65, 127, 129])
    accuracy.check(target.config(heads=4, kv_heads=2), layout, 449, causal=causal)


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_query_sees_exactly_its_keys(target, variant, causal):
    config = target.config(**VARIANTS[variant])
    for lengths in [0, *EDGES[:9]], EDGES[9:], [1, 257]:  # the reference is quadratic in each
        counting.check(config, Layout.from_lengths(lengths), sum(lengths), causal=causal)


@pytest.mark.targets(only=["interpreted"])
def test_each_query_sees_exactly_its_keys_in_a_small_pack(config):
    counting.check(config, Layout.from_lengths([0, 1, 33, 65]), 99)


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_long_documents_among_short_ones(target, variant):
    accuracy.check(
        target.config(**VARIANTS[variant]), Layout.from_lengths([5, 330, 0, 256, 20]), 620
    )


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("variant", ["bf16-64-G2", "fp16-128-G1"])
def test_a_document_long_enough_for_the_backward_that_is_not_deterministic(target, variant):
    layout = Layout.from_lengths([5, 790, 20])
    accuracy.check(target.config(**VARIANTS[variant]), layout, 820, deterministic=False)


@pytest.mark.targets(slow=["interpreted"])
def test_random_packs(target):
    @settings(max_examples={"interpreted": 3, "emulated": 15}.get(target.level, 50))
    @given(
        lengths=st.lists(st.integers(0, 20) | st.sampled_from(EDGES), min_size=1, max_size=5),
        padding=st.sampled_from([0, 1, 70]),
        variant=st.sampled_from(list(VARIANTS.values())),
        causal=st.booleans(),
        deterministic=st.booleans(),
        scale=st.sampled_from([None, 0.02, 0.3]),
    )
    def check(lengths, padding, variant, **options):
        layout = Layout.from_lengths(lengths)
        accuracy.check(target.config(**variant), layout, sum(lengths) + padding, **options)

    check()


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_a_scale_that_is_not_positive(config, scale):
    accuracy.check(config, [0, 5, 75], 75, scale=scale)


@pytest.mark.targets(slow=["triton-sm_80", "triton-sm_90"])
@pytest.mark.parametrize("group", [3, 7])
def test_groups_that_do_not_divide_a_tile(target, group):
    accuracy.check(target.config(heads=group), [0, 11, 78], 80)


@pytest.mark.targets(without=["cuda"], slow=["emulated"])
@pytest.mark.parametrize(
    ("head_dim", "head_dim_v"),
    [(1, 1), (8, 8), (40, 40), (72, 72), (80, 80), (96, 96), (192, 192), (192, 128), (256, 256)],
)
def test_other_head_dims(target, head_dim, head_dim_v):
    accuracy.check(target.config(head_dim=head_dim, head_dim_v=head_dim_v, heads=1), [0, 3, 69], 70)


@pytest.mark.targets(without=["interpreted"], slow=["triton-sm_80", "triton-sm_90"])
def test_head_dim_96(target):
    config, layout = target.config(head_dim=96, heads=3), Layout.from_lengths([3, 0, 270, 33])
    accuracy.check(config, layout, 310)
    counting.check(config, layout, 310, window=(40, 9), causal=False)
    isolation.check(config, layout, 310)


@pytest.mark.targets(only=["triton"], without=["interpreted"], slow=["emulated"])
@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(256, 256), (320, 256), (512, 512)])
def test_wide_heads_with_gqa(target, head_dim, head_dim_v):
    config = target.config(head_dim=head_dim, head_dim_v=head_dim_v, heads=4)
    layout = Layout.from_lengths([3, 0, 270, 33])
    accuracy.check(config, layout, 310)
    counting.check(config, layout, 310, window=(40, 9), causal=False)
    isolation.check(config, layout, 310)


@pytest.mark.targets(only=["torch"])
def test_a_head_dim_past_the_kernels(target):
    accuracy.check(target.config(head_dim=520), [0, 3, 69], 70)


@pytest.mark.targets(without=["cuda"], slow=["emulated"])
def test_float32_is_not_cut_down_to_tf32(target):
    config = target.config(torch.float32)
    inputs = config.inputs(80)
    found = config.run(inputs, [0, 10, 80])
    for name, exact in accuracy.dense(inputs, [0, 10, 80], torch.float64).items():
        accuracy.require_close(name, found[name], exact, 2e-5)  # TF32 is 50 times worse


def _check_extreme_scores(config):
    q, k, v, d_out = config.inputs(2)[:4]
    inputs = Inputs(q.fill_(6), k.fill_(-6), v.fill_(1), (4 * d_out).round())
    results = config.run(inputs, [0, 1, 2])
    assert torch.equal(results["out"], v)
    assert torch.equal(results["dv"], inputs.d_out)
    assert not results["dq"].any()
    assert not results["dk"].any()


def test_extreme_scores(target):
    _check_extreme_scores(target.config(**VARIANTS["fp16-128-G1"]))


@pytest.mark.targets(without=["cuda"], slow=["emulated"])
def test_extreme_scores_in_a_small_head(target):
    _check_extreme_scores(target.config(torch.float16, head_dim=16, heads=1))


def test_empty_documents(config):
    inputs = config.inputs(5)
    plain = matches_reference(config, inputs, [0, 5])
    torch.testing.assert_close(config.run(inputs, [0, 0, 0, 5, 5]), plain, rtol=0, atol=0)


def test_no_tokens_give_an_empty_output_in_the_graph(config):
    results = config.run(config.inputs(0), [0])
    assert results["out"].shape == results["dq"].shape == (0, 2, 64)
    assert results["dk"].shape == (0, 1, 64)


@pytest.mark.targets(slow=["emulated", "cpu"], without=["interpreted"])
def test_more_documents_than_a_grid_axis_holds(config, gpu):
    if gpu:  # Emulated blocks run one after another, so one persistent block takes every tile.
        gpu.instruction_limit *= 8
    inputs = config.inputs(140_000)
    results = config.run(inputs, torch.arange(0, 140_001, 2))
    for start in 0, 131_000, 139_800:
        part = {
            name: x[:, start : start + 200] if name == "lse" else x[start : start + 200]
            for name, x in results.items()
        }
        accuracy.compare(part, cut(inputs, start, start + 200), list(range(0, 201, 2)))


@pytest.mark.targets(slow=["interpreted"])
def test_enough_segments_for_three_rounds_of_the_search_for_a_work_tile(config):
    lengths = [0] * 1100
    lengths[0], lengths[31], lengths[33], lengths[1023], lengths[1025], lengths[-1] = range(1, 7)
    accuracy.check(config, Layout.from_lengths(lengths), 24)
