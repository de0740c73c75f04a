"""Each option on an input whose answer is known, and then combinations against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import packattn
from packattn import Layout
from packattn.backend_checks import counting, isolation
from packattn.backend_checks.config import Inputs
from tests.contract.helpers import check_dropout, matches_reference, probe

not_on_cuda = pytest.mark.targets(without=["cuda"])
rare_variant = pytest.mark.targets(without=["cuda"], slow=["emulated"])
# Triton takes long to compile one more specialisation, and the CUDA kernels are already built.
rare_on_triton = pytest.mark.targets(slow=["triton-sm_80", "triton-sm_90"])


def zeros(config, tokens):
    return Inputs(*map(torch.zeros_like, config.inputs(tokens)[:4]))


def test_a_window_is_inclusive(config):
    assert probe(config, [0, 5], 5, window=(1, 0)) == [0, 0.5, 1.5, 2.5, 3.5]
    assert probe(config, [0, 5], 5, window=(0, 1), causal=False) == [0.5, 1.5, 2.5, 3.5, 4]
    assert probe(config, [0, 3], 3, window=(-1, 5)) == [0, 0.5, 1]
    assert probe(config, [0, 3], 3, window=(2**40, 2**40), causal=False) == [1, 1, 1]


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    "window", [(0, 0), (15, 0), (64, 0), (33, 17), (-1, 16), (127, -1)], ids=str
)
def test_a_window_sees_exactly_its_keys(config, window, deterministic):
    options = {"window": window, "causal": False, "deterministic": deterministic}
    counting.check(config, Layout.from_lengths([40, 290, 100]), 430, **options)


@rare_on_triton
def test_softcap(config):
    inputs = zeros(config, 2)
    inputs.q[..., 0], inputs.k[1, :, 0], inputs.v[1] = 1, 10, 1
    out = config.run(inputs, [0, 2], scale=1.0, softcap=1.0)["out"]
    assert out[1, 0, 0].item() == pytest.approx(0.731, abs=3e-3)


@rare_on_triton
def test_sinks_get_a_gradient(config):
    inputs = zeros(config, 3)
    inputs.v[:], inputs.d_out[:, 0, 0] = 1, 1
    results = config.run(inputs, [0, 3], sinks=torch.zeros(2, device=config.device))
    assert results["out"][:, 0, 0].tolist() == pytest.approx([1 / 2, 2 / 3, 3 / 4], abs=3e-3)
    assert results["dsinks"].tolist() == pytest.approx([-0.660, 0], abs=3e-3)


@rare_variant
def test_alibi_subtracts_slope_times_distance(config):
    inputs = zeros(config, 4)
    inputs.v[1::2] = 1
    slopes = torch.tensor([[0, math.log(3)], [math.log(7), 0]], device=config.device)
    out = config.run(inputs, [0, 2, 4], alibi_slopes=slopes)["out"]
    assert out[1::2, :, 0].flatten().tolist() == pytest.approx(
        [1 / 2, 3 / 4, 7 / 8, 1 / 2], abs=3e-3
    )


@rare_on_triton
def test_the_lse_gets_a_gradient(config):
    inputs = config.inputs(75)
    ones = torch.ones(2, 75, device=config.device)
    matches_reference(config, inputs._replace(d_out=0 * inputs.d_out, d_lse=ones), [0, 5, 75])


@not_on_cuda
@pytest.mark.targets(slow=["triton-sm_80"])
def test_causal_masks_align_at_the_last_key(config):
    assert probe(config, [0, 2], 2, 5, cu_seqlens_k=[0, 5]) == [1.5, 2]
    assert probe(config, [0, 4], 4, 2, cu_seqlens_k=[0, 2]) == [0, 0, 0, 0.5]


@not_on_cuda
@pytest.mark.targets(slow=["triton-sm_80"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([0, 0, 3, 3], [0, 2, 5, 7]),
        ([0, 2, 5], [0, 0, 3]),
        ([0, 70, 72], [0, 3, 140]),
        ([0, 2], [0, 0]),
    ],
    ids=str,
)
def test_sides_of_different_lengths(config, queries, keys):
    matches_reference(config, config.inputs(queries[-1], keys[-1]), queries, cu_seqlens_k=keys)


@pytest.mark.targets(without=["cuda"], slow=["interpreted"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 60), (5, 200), (60, 3), (200, 5)], ids=str)
def test_whole_tiles_of_keys_that_nobody_sees_and_of_queries_that_see_nothing(
    config, queries, keys
):
    """Their mainloops still run once. For short and long documents, with NaN in all padding."""
    inputs = config.inputs(queries + 70, keys + 70)
    layouts = [Layout.from_segment_ids([1] * length + [0] * 70) for length in (queries, keys)]
    options = {"cu_seqlens_k": layouts[1], "window": (1, 0)}
    clean = matches_reference(config, inputs, layouts[0], **options)
    for x, length in zip(inputs, (queries, keys, keys, queries), strict=False):
        x[length:] = torch.nan
    isolation.require_same_bits(config.run(inputs, layouts[0], **options), clean, "beside NaN")


@pytest.mark.targets(without=["cuda"], slow=["interpreted"])
@pytest.mark.parametrize("length", [7, 70])
def test_nan_in_a_document_with_one_empty_side_gives_zeros(config, length):
    offsets = [0, 5, 5, 5 + length], [0, 5, 5 + length, 5 + length]
    inputs = config.inputs(5 + length, 5 + length)
    for x in inputs[:4]:
        x[5:] = torch.nan
    results = config.run(inputs, offsets[0], cu_seqlens_k=offsets[1])
    assert not any(results[name][5:].any() for name in ("out", "dq", "dk", "dv"))


@rare_variant
def test_trailing_padding_reads_no_slopes_of_its_own(config):
    slopes = torch.rand(2, config.heads, device=config.device)
    matches_reference(config, config.inputs(20), [0, 5, 12], alibi_slopes=slopes)


@pytest.mark.targets(without=["cuda"], slow=["interpreted"])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": (40, 0)}], ids=str)
def test_cross_attention_sees_exactly_its_keys(config, options):
    keys = Layout.from_lengths([300, 1, 65, 0, 20])
    queries = Layout.from_lengths([17, 70, 290, 5, 0])
    counting.check(config, queries, 390, 400, cu_seqlens_k=keys, **options)


@rare_variant
def test_dropout_drops_its_share_and_scales_the_rest(config):
    inputs = zeros(config, 64)
    inputs.v[:, 0] = torch.eye(64)
    p = config.run(inputs, [0, 64], causal=False, dropout_p=0.25)["out"].float() * 64
    assert p.unique().tolist() == pytest.approx([0, 4 / 3], abs=1e-2)
    assert (p == 0).float().mean().item() == pytest.approx(0.25, abs=0.025)
    assert not torch.equal(p[:, 0], p[:, 1])
    again = config.run(inputs, [0, 64], causal=False, dropout_p=0.25)["out"].float() * 64
    assert not torch.equal(p, again)


@rare_variant
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_keeps_its_mask_under_checkpointing(config, reentrant):
    """With v and dO the identity, the output is P and dV is its transpose."""
    q, k, v, d_out = zeros(config, 64)[:4]
    v[:, 0], d_out[:, 0] = torch.eye(64), torch.eye(64)

    def attend(v):
        options = {"causal": False, "dropout_p": 0.5, "backend": config.backend}
        return packattn.attention(q, k, v, [0, 64], **options)

    out = checkpoint(attend, v.requires_grad_(), use_reentrant=reentrant)
    out.backward(d_out)
    assert 0.4 < (out[:, 0] == 0).float().mean() < 0.6
    assert torch.equal(v.grad[:, 0], out[:, 0].T)


OPTIONS = ("softcap", "alibi_slopes", "sinks", "dropout_p", "d_lse", "cu_seqlens_k", "head_dim_v")
LENGTH = st.integers(0, 20) | st.sampled_from([33, 64, 65, 100])


@pytest.mark.targets(slow=["triton-sm_80", "interpreted"])
def test_random_combinations(target):
    # Two specialisations between them hold every option.
    subsets = st.sets(st.sampled_from(OPTIONS))
    if target.backend == "cuda":
        subsets = st.sets(st.sampled_from(["softcap", "sinks", "d_lse"]))
    elif target.level in ("emulated", "gpu"):
        subsets = st.sampled_from([set(OPTIONS) - {"dropout_p"}, {"dropout_p"}])

    @settings(max_examples={"cpu": 100, "interpreted": 6}.get(target.level, 20))
    @given(
        on=subsets,
        lengths=st.lists(st.tuples(LENGTH, LENGTH), min_size=1, max_size=3),
        window=st.tuples(st.integers(-1, 70), st.integers(-1, 70)),
        causal=st.booleans(),
        seed=st.integers(0, 2**16),
    )
    def check(on, lengths, seed, **options):
        config = target.config(heads=3, head_dim_v=32 if "head_dim_v" in on else None)
        queries, keys = zip(*lengths, strict=True)
        keys = keys if "cu_seqlens_k" in on else queries
        inputs, layout = (
            config.inputs(sum(queries) + 2, sum(keys) + 2, seed),
            Layout.from_lengths(queries),
        )
        torch.manual_seed(seed)
        values = {
            "softcap": (0.5, 30.0)[seed % 2],
            "alibi_slopes": torch.rand(len(lengths), 3).to(config.device),
            "sinks": torch.randn(3).to(config.device),
            "cu_seqlens_k": Layout.from_lengths(keys),
            # With any gain but a power of two, a query that sees one key has a dQ of pure rounding.
            "dropout_p": (0.75, 0.5)[seed % 2],
        }
        options |= {name: value for name, value in values.items() if name in on}
        if "d_lse" in on:
            inputs = inputs._replace(d_lse=torch.randn(3, len(inputs.q)).to(config.device))
        if "dropout_p" in on:
            check_dropout(config, inputs, layout, seed, options)
        else:
            matches_reference(config, inputs, layout, **options)

    check()


@pytest.mark.targets(only=["cpu"])
def test_the_oracle_for_dropout_has_the_right_gradients(target):
    config = target.config(torch.float64, head_dim=3)

    def attend(q, k, v, sinks):
        torch.manual_seed(0)
        options = {"dropout_p": 0.3, "softcap": 2.0, "sinks": sinks, "return_lse": True}
        return packattn.attention(q, k, v, [0, 2, 7], **options)

    leaves = [x.requires_grad_() for x in (*config.inputs(7)[:3], torch.ones(2).double())]
    assert torch.autograd.gradcheck(attend, leaves)


@rare_on_triton
def test_options_keep_documents_isolated(config):
    slopes = torch.tensor([0.5, 0.1], device=config.device)
    options = {"softcap": 5.0, "alibi_slopes": slopes, "sinks": -slopes, "window": (30, 0)}
    if config.backend == "cuda":
        del options["alibi_slopes"]
    isolation.check(config, Layout.from_lengths([3, 66, 9]), 80, **options)


@pytest.mark.targets(only=["cuda"])
def test_cuda_refuses_a_tree_by_name(config):
    with pytest.raises(ValueError, match=r"backend='cuda' cannot run this call.*a tree"):
        config.run(config.inputs(4), Layout.from_groups([(2, [1, 1])]))


@pytest.mark.targets(only=["cuda"])
@pytest.mark.parametrize("name", ["alibi_slopes", "dropout_p", "cu_seqlens_k"])
def test_what_cuda_does_not_cover_is_refused_by_name(config, name):
    per_head = torch.ones(2, device=config.device)
    value = {"dropout_p": 0.1, "cu_seqlens_k": [0, 3]}.get(name, per_head)
    with pytest.raises(ValueError, match=f"backend='cuda' cannot run this call.*{name}"):
        config.run(config.inputs(4), [0, 4], **{name: value})
