"""How the Triton kernels fill a GPU and its L2, on the simulator. These are counts, not times."""

import pytest

from bench.cases import make_case
from bench.schedules import Schedule, simulate

slow = pytest.mark.slow


def passes(arch, workload, shape, tokens=4096):
    case = make_case(workload, tokens, shape)
    floors = case.forward_cost.bytes, case.backward_cost.bytes
    return [*map(Schedule.of, simulate("triton", case, arch), floors)]


# FlashAttention's schedule has one job for each query head and 128 keys. These are its busy shares.
PEER = {
    "gsm8k": {"32/8x128": 0.94, "28/4x128": 0.92, "14/2x64": 0.86, "9/3x64": 0.78},
    "openchat": {"32/8x128": 0.90, "28/4x128": 0.88, "14/2x64": 0.78, "9/3x64": 0.66},
}


@pytest.mark.parametrize(
    ("arch", "workload", "shape"),
    [
        pytest.param(*case, marks=[slow] * (case != ("sm_90", "gsm8k", "32/8x128")))
        for arch in ("sm_80", "sm_90")
        for workload in PEER
        for shape in PEER[workload]
        for case in [(arch, workload, shape)]
    ],
)
def test_the_backward_keeps_the_gpu_busy(arch, workload, shape):
    forward, backward = passes(arch, workload, shape)
    assert backward.busy_share >= PEER[workload][shape] - 0.05
    assert max(forward.empty_share, backward.empty_share) < 0.25
    if shape == "32/8x128":
        assert backward.dram_over_floor <= (1.35 if workload == "gsm8k" else 1.7)


@pytest.mark.parametrize(
    ("arch", "workload", "shape", "tokens"),
    [
        pytest.param("sm_80", "tree-2048+16x256", "32/8x128", 6144, marks=slow),
        pytest.param("sm_90", "tree-2048+16x256", "32/8x128", 6144, marks=slow),
        # Most of its work lies in two key tiles, which only their splits can spread.
        pytest.param("sm_90", "tree-128+8x512", "14/2x64", 4224, marks=slow),
        ("sm_90", "tree-64+50x40", "16/8x64", 2064),
    ],
)
def test_a_prompts_key_tiles_keep_the_gpu_busy(arch, workload, shape, tokens):
    assert passes(arch, workload, shape, tokens)[1].busy_share >= 0.8


def test_the_shortest_documents_leave_few_programs_empty_and_are_read_once():
    for schedule in passes("sm_90", "sst2", "32/8x128"):
        assert schedule.empty_share < 0.25
        assert schedule.dram_over_floor <= 1.15


@slow
@pytest.mark.parametrize("shape", ["32/8x128", "28/4x128"])
def test_long_documents_are_not_reread_much(shape):
    for schedule in passes("sm_80", "openchat", shape, tokens=16384):
        assert schedule.dram_over_floor <= 1.7


@slow
@pytest.mark.parametrize("group", [3, 7])
def test_an_odd_group_costs_little_more_for_each_head(group):
    def flops_a_head(heads):
        forward, backward = simulate("triton", make_case("sst2", 4096, f"{heads}/1x64"), "sm_90")
        return sum(launch.tensor_flops for launch in (*forward, *backward)) / heads

    assert flops_a_head(group) <= 1.2 * flops_a_head(group + 1)
