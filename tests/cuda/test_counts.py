"""The work that the mma.sync kernels do, counted on the emulator."""

import pytest

from bench import counts
from packattn import Layout
from packattn.bench.case import Case
from packattn.bench.workloads import draw
from tests.targets import Target

HEAD_DIM = 128
KV_HEADS = 8  # the fewest that need no chunks, and so no partial sums


def launches(lengths, group=1, head_dim=HEAD_DIM, arch="sm_80", kv_heads=1, **options):
    target = Target("cuda", "emulated", arch)
    config = target.config(head_dim=head_dim, heads=group * kv_heads, kv_heads=kv_heads)
    with target.running() as gpu:
        config.run(config.inputs(sum(lengths)), Layout.from_lengths(lengths), **options)
    return gpu.launches


def main_launches(*arguments, **options):
    return [launch for launch in launches(*arguments, **options) if launch.tensor_flops]


def counted(lengths, **options):
    return counts.Counts.of(launches(lengths, **options))


def floor(lengths, group=1, kv_heads=1):
    config = Target("cuda", "emulated").config()
    shape = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": HEAD_DIM}
    return counts.floor(Case("", lengths, **shape, dtype=config.dtype, device=config.device))


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize(("workload", "most_flops"), [("gsm8k", 1.6), ("sst2", 3.3)])
def test_short_documents_stay_near_the_floor(workload, most_flops, group, deterministic):
    lengths = draw(workload, 1024)
    found = counted(lengths, group=group, kv_heads=KV_HEADS, deterministic=deterministic)
    least_bytes, useful = floor(lengths, group, KV_HEADS)
    # The floor counts a read of the output in the backward, which local rows do without.
    assert 0.85 * least_bytes <= found.bytes_touched <= 1.1 * least_bytes
    assert useful <= found.tensor_flops <= most_flops * useful
    assert found.launches == (3 if deterministic else 5)


@pytest.mark.parametrize(("causal", "fragments"), [(True, 10), (False, 16)])
@pytest.mark.parametrize("group", [1, 4])
def test_a_document_of_one_kv_tile_takes_five_gemms(group, causal, fragments):
    """Of its sixteen 16 x 16 fragments of scores, a causal mask leaves ten."""
    forward, backward = main_launches([64] * 8, group, causal=causal)
    one_gemm = 8 * group * fragments * 2 * 16 * 16 * HEAD_DIM
    assert (forward.tensor_flops, backward.tensor_flops) == (2 * one_gemm, 5 * one_gemm)


def test_the_backward_of_a_document_of_one_kv_tile_never_reads_the_output():
    forward, backward = main_launches([64] * 8)
    tensor, lse, offsets = 8 * 64 * HEAD_DIM * 2, 8 * 64 * 4, 2 * 32
    assert forward.bytes_touched == 4 * tensor + lse + offsets
    assert 0 < backward.bytes_touched - (7 * tensor + lse) <= 512  # the plan


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_a_long_document_takes_five_gemms_if_it_need_not_be_deterministic(arch):
    _, useful = floor([2048])
    assert useful <= counted([2048], arch=arch, deterministic=False).tensor_flops <= 1.15 * useful


@pytest.mark.parametrize("group", [1, 4])
def test_a_long_document_spends_few_instructions_beside_its_gemms(group):
    forward, backward = main_launches([2048], group, deterministic=False)
    mma = 2 * 16 * 8 * 16
    assert forward.instructions <= 4.0 * forward.tensor_flops / mma
    assert backward.instructions <= 3.6 * backward.tensor_flops / mma


def test_a_window_skips_the_fragments_outside_it():
    assert counted([2048], window=(64, 0)).tensor_flops <= counted([2048]).tensor_flops / 10


def test_work_follows_the_real_tiles():
    """One long document does not make short ones cost more, as a grid sized by max_seqlen would."""
    long, short, both = counted([1024]), counted([4] * 250), counted([4] * 250 + [1024])
    assert both.tensor_flops == long.tensor_flops + short.tensor_flops
    assert both.instructions <= 1.1 * (long.instructions + short.instructions)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
@pytest.mark.parametrize(("head_dim", "group"), [(64, 3), (128, 1)])
def test_no_bank_conflicts(arch, head_dim, group):
    found = main_launches([1, 17, 40, 64, 200, 800], group, head_dim, arch, deterministic=False)
    assert [launch.bank_conflicts for launch in found] == [0] * 3
