"""The order of work, and who computes delta, depend on the pack. No bit of a result may."""

import pytest
import torch

from packattn import Layout
from packattn.backend_checks import counting, isolation
from tests.contract.helpers import VARIANTS, matches_reference

pytestmark = pytest.mark.targets(only=["triton"], slow=["interpreted"])

# Two batches of segments, padding inside and after them, and a document too long for inline delta.
IDS = [1] * 150 + [0] * 70 + [2] * 530 + [3] * 65 + [i // 2 for i in range(8, 80)] + [0] * 9
LAYOUT = Layout.from_segment_ids(IDS)


@pytest.mark.targets(slow=["triton-sm_80"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_size_of_the_cache_changes_no_bit(target, variant, shrink_cache):
    config = target.config(**VARIANTS[variant])
    config = config._replace(heads=3 * config.heads, kv_heads=3)
    inputs = config.inputs(len(IDS))
    shrink_cache(10_000)  # all heads in one section, a tail of the whole batch, and no inline delta
    expected = matches_reference(config, inputs, LAYOUT)
    tiles = -(-530 * config.heads // config.kv_heads // 64)
    for cache_tiles in 1, 2 * tiles:  # the second gives the long document sections of 1 and 2 heads
        shrink_cache(cache_tiles)
        isolation.require_same_bits(config.run(inputs, LAYOUT), expected, f"with {cache_tiles}")


@pytest.mark.targets(only=["emulated"])
def test_shared_and_private_row_stats_give_the_same_bits(target, shrink_cache):
    """A key tile computes its own delta if the emulator runs it before one of the query tiles."""
    config = target.config(**VARIANTS["bf16-128-G4"])
    inputs, offsets = config.inputs(140), [0, 20, 140]
    expected, traffic = matches_reference(config, inputs, offsets), set()
    shrink_cache(1)
    for seed in range(6):
        with target.running(seed) as gpu:
            isolation.require_same_bits(config.run(inputs, offsets), expected, f"in order {seed}")
        traffic.add(gpu.launches[-1].bytes_requested)
    assert len(traffic) > 1


@pytest.mark.parametrize("window", [(-1, -1), (200, 0), (70, 130)], ids=str)
def test_splits_sum_each_query_once(target, window, shrink_cache):
    shrink_cache(1)
    config = target.config(**VARIANTS["bf16-128-G4"])
    layout = Layout.from_segment_ids([1] * 129 + [0] * 130 + [2] * 321)
    counting.check(config, layout, 580, window=window, causal=False)


@pytest.mark.targets(slow=["emulated"])
@pytest.mark.parametrize("cache_tiles", [1, 10_000])
def test_splits_in_cross_attention_with_a_gradient_of_the_lse(target, cache_tiles, shrink_cache):
    shrink_cache(cache_tiles)
    config = target.config(heads=7)
    queries = Layout.from_segment_ids([1] * 300 + [0] * 20 + [2] * 9 + [3] * 200)
    keys = Layout.from_segment_ids([1] * 70 + [0] * 130 + [2] * 290 + [3] * 600)
    inputs = config.inputs(529, 1090)._replace(d_lse=torch.randn(7, 529).to(config.device))
    for causal in True, False:
        matches_reference(config, inputs, queries, cu_seqlens_k=keys, causal=causal)
