"""Beside FlashAttention 2 and 4, which this downloads and compiles."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from bench import cases, counts
from emulator import machine_code
from packattn.bench.case import Case
from packattn.bench.workloads import LONG_SETS, SHORT_SETS
from tests.emulator.test_machine_code import tensor_flops, total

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


@pytest.fixture(scope="module")
def count_flash_attention_4():
    """In a process of its own, since other tests must not find `flash_attn` imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda case: pool.submit(counts.count, "flash-attn-4", case, "sm_90").result()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "launches"), [(2, 2, 64, 4), (4, 1, 128, 8), (7, 1, 128, 8)]
)
def test_flash_attention_4_is_right_on_the_emulator(
    count_flash_attention_4, heads, kv_heads, head_dim, launches
):
    """`count` holds its output and gradients to the reference. Under GQA it sums dK and dV too."""
    case = Case(
        "edges", (1, 63, 128, 129, 300), heads=heads, kv_heads=kv_heads, head_dim=head_dim,
        dtype=torch.bfloat16, device=torch.device("cpu"),
    )  # fmt: skip
    assert count_flash_attention_4(case).launches == launches


@pytest.mark.parametrize("shape", cases.SHAPES)
@pytest.mark.parametrize("workload", SHORT_SETS)
def test_the_short_sets_on_hopper(count_flash_attention_4, workload, shape):
    case = cases.make_case(workload, 2048, shape)
    theirs = count_flash_attention_4(case)
    for contender in "cuda", "triton":
        ours = counts.count(contender, case, "sm_90")
        assert ours.bytes_touched <= 0.6 * theirs.bytes_touched
        assert ours.tensor_flops <= theirs.tensor_flops


@pytest.mark.parametrize(
    ("contender", "arch"),
    [("flash-attn-2", "sm_80"), *((x, y) for x in ("cuda", "triton") for y in ("sm_80", "sm_90"))],
)
def test_the_machine_code_does_the_work_that_the_ptx_did(contender, arch):
    for launch in counts.checked_launches(contender, counts.make_case("gsm8k", 1024, 4), arch):
        issued, statements = machine_code.issued(launch), launch.program.entry.body.statements
        runs = zip(statements, launch.issued, strict=True)
        exponentials = sum(times for s, times in runs if s.opcode.startswith("ex2"))
        assert total(r"MUFU\.EX2", issued) == pytest.approx(exponentials, rel=0.01)
        assert tensor_flops(issued) == pytest.approx(launch.tensor_flops, rel=0.01)
