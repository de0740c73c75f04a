"""Beside FlashAttention 2, whose source this downloads and compiles."""

import pytest

from bench import counts
from packattn.bench.workloads import LONG_SETS, SHORT_SETS

pytestmark = pytest.mark.slow


def over_flash_attention(contender, workload, group):
    """`count` checks the results, so this also tests the emulator on FlashAttention's kernels."""
    case = counts.make_case(workload, 8192, group)
    ours, theirs = (counts.count(name, case, "sm_80") for name in (contender, "flash-attn-2"))
    return counts.Counts(*(a / b for a, b in zip(ours, theirs, strict=True)))


@pytest.mark.parametrize(("group", "most_bytes"), [(1, 0.6), (4, 0.45)])
@pytest.mark.parametrize("workload", SHORT_SETS)
def test_the_short_sets(workload, group, most_bytes):
    ratios = over_flash_attention("cuda", workload, group)
    assert ratios.bytes_touched <= most_bytes
    assert ratios.tensor_flops <= 0.7
    assert ratios.bytes_requested <= 1
    assert ratios.instructions <= 1


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize("workload", LONG_SETS)
def test_the_long_sets(workload, group):
    assert max(over_flash_attention("cuda-nondet", workload, group)[:4]) <= 1.1
