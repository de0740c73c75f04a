"""Softcap, sinks and head dim 96, through every path of the CUDA kernels."""

import pytest
import torch

from packattn import Layout
from packattn.backend_checks import isolation
from tests.contract.helpers import matches_reference

pytestmark = pytest.mark.targets(only=["cuda"], without=["cuda-sm_89"])

# Local rows, query work tiles, chunks and padding. The last document is long enough for dq_accum.
SHORT, LONG = [1, 40, 0, 290], [7, 770]


def run(config, lengths, **options):
    tokens, generator = sum(lengths) + 9, torch.Generator().manual_seed(0)
    d_lse = torch.randn(config.heads, tokens, generator=generator).to(config.device)
    inputs = config.inputs(tokens)._replace(d_lse=d_lse)
    return matches_reference(config, inputs, Layout.from_lengths(lengths), **options)


def sinks_for(config):
    return torch.linspace(-3, 4, config.heads, device=config.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 96, 128])
@pytest.mark.parametrize("softcap", [0, 1.5])
def test_every_kernel_with_sinks(target, dtype, head_dim, softcap):
    config = target.config(dtype, head_dim, heads=6, kv_heads=2)
    run(config, SHORT, softcap=softcap, sinks=sinks_for(config))


@pytest.mark.parametrize(("head_dim", "softcap"), [(64, 0), (64, 1.5), (96, 0)])
def test_a_long_document_that_need_not_be_deterministic(target, head_dim, softcap):
    config = target.config(head_dim=head_dim, heads=3)
    run(config, LONG, softcap=softcap, sinks=sinks_for(config), deterministic=False)


@pytest.mark.parametrize("softcap", [1e-30, 50, 1e6, 1e30])
@pytest.mark.parametrize("scale", [-0.5, 0.0, 0.125])
def test_caps_and_scales_of_any_size(target, softcap, scale):
    config = target.config(torch.float16)
    run(config, [5, 140], softcap=softcap, scale=scale, causal=False, window=(100, 9))


def test_sinks_far_from_the_scores(target):
    config = target.config(heads=4)
    run(config, [5, 70], sinks=torch.tensor([-torch.inf, -200, 30, 200], device=config.device))


def test_a_document_gets_the_same_bits_in_any_pack(target):
    config = target.config(head_dim=96, heads=3)
    inputs, options = config.inputs(400), {"softcap": 2.0, "sinks": sinks_for(config)}
    packed = isolation.rows(config.run(inputs, [0, 33, 330, 400], **options), slice(33, 330))
    alone = config.run(inputs.map(lambda x: x[33:330]), [0, 297], **options)
    isolation.require_same_bits(packed, alone, "in a pack")
