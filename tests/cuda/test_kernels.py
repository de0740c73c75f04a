"""Edge cases of the sm80 kernels that the contract suite does not know about."""

import pytest
import torch

from packattn import Layout
from packattn.arguments import build_call
from packattn.backend_checks import accuracy, counting, isolation
from packattn.backends import cuda
from tests.contract.helpers import matches_reference
from tests.targets import Target

LONG = 768  # kLongDocument

# At head dim 128, the long backward has two warpgroups on sm_80 and one on sm_89.
both_warpgroup_counts = pytest.mark.parametrize("config", ["sm_80", "sm_89"], indirect=True)


@pytest.fixture
def config(request):
    target = Target("cuda", "emulated", getattr(request, "param", "sm_80"))
    with target.running(seed=1):
        yield target.config(head_dim=128, heads=3)


def test_either_side_of_the_length_that_takes_the_long_backward(config):
    lengths = [LONG - 1, LONG]
    config = config._replace(heads=1)
    counting.check(config, Layout.from_lengths(lengths), sum(lengths) + 2, deterministic=False)


@both_warpgroup_counts
@pytest.mark.parametrize(
    "options",
    [{"causal": False}, {"window": (LONG, 0)}, {"causal": False, "window": (7, LONG)}],
    ids=["full", "left", "right"],
)
def test_masks_in_the_long_backward(config, options):
    counting.check(config._replace(heads=1), [0, 5, 930], 930, deterministic=False, **options)


@both_warpgroup_counts
def test_the_long_backward_with_a_negative_scale_padding_and_a_gradient_for_the_lse(config):
    layout = Layout.from_segment_ids([0] * 3 + [1] * (LONG + 9) + [0] * 70 + [2] * 20)
    inputs = config.inputs(LONG + 102)
    d_lse = torch.randn(3, LONG + 102, generator=torch.Generator().manual_seed(0))
    options = {"deterministic": False, "scale": -0.1}
    matches_reference(config, inputs._replace(d_lse=d_lse), layout, **options)


@pytest.mark.parametrize("window", [(0, 0), (5, 0), (0, 20), (16, 16), (47, 1)], ids=str)
def test_narrow_windows_mix_local_rows_with_others_in_every_tile(config, window):
    layout, options = Layout.from_lengths([150, 64, 81]), {"causal": False, "window": window}
    counting.check(config, layout, 300, **options)
    isolation.check(config, layout, 300, **options)


@pytest.mark.parametrize("kv_heads", [3, 6, 8])
def test_grids_with_one_two_and_four_adjacent_kv_heads(config, kv_heads):
    accuracy.check(config._replace(head_dim=64, heads=kv_heads, kv_heads=kv_heads), [0, 70, 75], 80)


@pytest.mark.parametrize(
    ("cu_seqlens", "seqused"),
    [
        ([0, 50, 2**31 - 1], None),
        ([-(2**31), -5, 900], None),
        ([60, 70, 900], None),
        ([5000, 6000, 7000], None),
        ([0, 50, 900], [2**31 - 1, -1]),
    ],
)
def test_unvalidated_cu_seqlens_stay_inside_the_tensors(config, cu_seqlens, seqused):
    """The emulator raises at any access outside an allocation."""
    q, k, v, d_out, _ = config._replace(heads=1).inputs(900)
    call = build_call(q, k, v, [0, 900], deterministic=False)._replace(
        cu_seqlens_q=torch.tensor(cu_seqlens, dtype=torch.int32),
        seqused_q=seqused and torch.tensor(seqused, dtype=torch.int32),
    )
    out, lse = cuda.forward(call)
    gradients = cuda.backward(call, out, lse, d_out, None)
    first = min(max(cu_seqlens[0], 0), 900)  # tokens before it belong to no segment
    assert all(x[first:].isfinite().all() for x in (out, gradients.q, gradients.k, gradients.v))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rise", [-9, 1, 4, 30])
def test_scores_that_rise_from_tile_to_tile(config, dtype, rise):
    """The forward raises row_max only once a row's probabilities have grown by about e^4."""
    config = config._replace(heads=1, dtype=dtype)
    inputs = config.inputs(400)
    inputs.q[:, :, 0] = torch.arange(400)[:, None] % 3 * 4  # a third of the rows stay level
    inputs.k[:, :, 0] = torch.arange(400)[:, None] / 64 * rise * 128**0.5 / 8
    matches_reference(config, inputs, [0, 400])


def test_a_row_keeps_its_bits_when_its_neighbours_raise_their_row_max(config):
    config = config._replace(heads=1)
    inputs = config.inputs(400)
    before = config.run(inputs, [0, 400])["out"]
    inputs.q[1::2] *= 16
    assert torch.equal(config.run(inputs, [0, 400])["out"][::2], before[::2])
