"""Isolation, the same bits in any pack, zeros in padding, and linear memory."""

from functools import partial

import pytest
import torch

from packattn import Layout
from packattn.backend_checks import isolation
from packattn.backend_checks.config import Inputs
from packattn.bench.memory import peak_bytes
from tests.contract.helpers import VARIANTS, cut, matches_reference


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": (20, 0)}], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_in_a_neighbour_changes_a_bit(target, variant, options):
    layout = Layout.from_lengths([1, 17, 0, 65, 31, 130, 64, 270, 3])
    isolation.check(target.config(**VARIANTS[variant]), layout, 600, **options)


def test_nan_does_not_cross_a_boundary(config):
    isolation.check(config, Layout.from_cu_seqlens([0, 65, 70]), 128)


@pytest.mark.targets(without=["interpreted"])
def test_nan_stays_out_of_a_backward_that_is_not_deterministic(config):
    inputs = config.inputs(850)
    poisoned = Inputs(*(x.clone() for x in inputs[:4]))
    for x in poisoned[:4]:
        x[:30], x[810:] = torch.nan, torch.inf
    results = config.run(poisoned, [0, 30, 810, 840], deterministic=False)
    alone = matches_reference(config, cut(inputs, 30, 810), [0, 780], deterministic=False)
    step = torch.finfo(config.dtype).eps
    torch.testing.assert_close(isolation.rows(results, slice(30, 810)), alone, rtol=step, atol=1e-4)
    assert not any(results[name][840:].any() for name in ("out", "dq", "dk", "dv"))


def _check_same_bits(config, length, **options):
    inputs = config.inputs(length + 150)
    alone = config.run(cut(inputs, 77, 77 + length), [0, length], **options)
    packed = config.run(inputs, [0, 70, 70, 77, 77 + length, 100 + length], **options)
    isolation.require_same_bits(isolation.rows(packed, slice(77, 77 + length)), alone, "in a pack")


@pytest.mark.targets(without=["torch-gpu"], slow=["interpreted"])
@pytest.mark.parametrize("length", [1, 19, 64, 65, 200, 300])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_document_gets_the_same_bits_in_any_pack(target, variant, length):
    _check_same_bits(target.config(**VARIANTS[variant]), length)


@pytest.mark.targets(without=["torch-gpu"])
def test_a_window_gets_the_same_bits_in_any_pack(config):
    _check_same_bits(config, 70, window=(9, 3), causal=False)


@pytest.mark.targets(without=["torch", "interpreted"])
def test_a_pack_that_fills_the_gpu_changes_no_bit(config):
    """A small launch splits each tile's work over several programs, and a large one does not."""
    inputs = config.inputs(300)
    alone = config.run(inputs, [0, 30, 300])
    crowded = config.run(inputs, [0, 30, *[300] * 700])
    isolation.require_same_bits(crowded, alone, "beside many documents")


@pytest.mark.targets(slow=["emulated"], without=["interpreted"])
def test_gradients_are_the_same_on_every_run(config):
    inputs = config.inputs(2048)
    first = config.run(inputs, [0, 2048])
    for _ in range(9):
        isolation.require_same_bits(config.run(inputs, [0, 2048]), first, "between runs")


@pytest.mark.targets(only=["emulated"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_order_of_warps_changes_no_bit(target, variant):
    config = target.config(**VARIANTS[variant])
    inputs, offsets = config.inputs(430), [0, 20, 120, 120, 420]
    first = matches_reference(config, inputs, offsets)
    for seed in range(3):
        with target.running(seed):
            isolation.require_same_bits(config.run(inputs, offsets), first, "with the warps' order")


@pytest.mark.parametrize(("offsets", "tokens"), [([0, 3, 5], 8), ([0], 3), ([0, 2], 150)])
def test_trailing_padding_is_zero(config, offsets, tokens):
    results = matches_reference(config, config.inputs(tokens), offsets)
    padding = isolation.rows(results, slice(offsets[-1], None))
    assert (padding.pop("lse") == -torch.inf).all()
    assert not any(x.any() for x in padding.values())


@pytest.mark.parametrize("ids", [[1, 1, 1, 0, 2, 2, 0, 0], [0] * 70 + [1] * 66 + [0, 2]], ids=len)
def test_padding_between_documents_is_zero(config, ids):
    inputs, is_padding = config.inputs(len(ids)), torch.tensor(ids, device=config.device) == 0
    results = matches_reference(config, inputs, Layout.from_segment_ids(ids))
    loud = Inputs(*(x.masked_fill(is_padding[:, None, None], 1e4) for x in inputs[:4]))
    isolation.require_same_bits(
        config.run(loud, Layout.from_segment_ids(ids)), results, "with 1e4 in padding"
    )
    assert not any(results[name][is_padding].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.targets(without=["interpreted", "emulated"])
@pytest.mark.parametrize("options", [{}, {"window": (900, 0)}], ids=str)
def test_memory_is_linear_in_the_length_of_a_document(config, options):
    assert _peak(config, 8192, **options) <= 4.5 * _peak(config, 2048, **options)


@pytest.mark.targets(only=["interpreted", "emulated"])
def test_the_kernels_allocate_little_besides_their_results(config):
    tokens = 300
    results = 2 * tokens * config.head_dim * 2 * (config.heads + config.kv_heads)
    assert results <= _peak(config, tokens, window=(3, 0)) <= 1.25 * results


def _peak(config, tokens, **options):
    inputs = config.inputs(tokens)
    run = partial(config.run, inputs, [0, tokens], **options)
    if config.device.type != "cuda":
        return peak_bytes(run, config.device)
    run()  # cuBLAS allocates its workspaces on first use
    # Bytes asked for, since the allocator may hand out a cached block that is 1 MB larger.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
