"""The work that the Hopper kernels do in a forward and backward, counted on the emulator."""

import pytest

from bench import cases, counts


def over_the_floor(contender, workload, tokens, group, kv_heads=1):
    """Bytes touched and tensor FLOPs, each over the least possible, and the launches."""
    case = cases.make_case(workload, tokens, f"{group * kv_heads}/{kv_heads}x128")
    found, (least_bytes, useful) = counts.count(contender, case, "sm_90"), counts.floor(case)
    return found.bytes_touched / least_bytes, found.tensor_flops / useful, found.launches


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize(("workload", "most_flops"), [("gsm8k", 2.3), ("sst2", 9)])
def test_short_documents_stay_near_the_floor(workload, most_flops, group):
    touched, flops, launches = over_the_floor("cuda", workload, 1024, group, kv_heads=8)
    assert touched <= 1.1
    assert 1 <= flops <= most_flops
    assert launches == 4


@pytest.mark.parametrize(("odd", "even"), [(3, 4), (7, 8)])
def test_odd_groups_fill_their_tiles(odd, even):
    flops = [over_the_floor("cuda", "sst2", 1024, group)[1] for group in (odd, even)]
    assert flops[0] <= 1.2 * flops[1]


def test_a_non_deterministic_call_costs_short_documents_no_work():
    fixed, free = (over_the_floor(name, "gsm8k", 2048, 1) for name in ("cuda", "cuda-nondet"))
    assert free[0] <= 1.001 * fixed[0]
    assert free[1:] == (fixed[1], fixed[2] + 1)


def test_a_document_of_one_work_tile_takes_five_gemms_in_the_backward():
    found = counts.count("cuda", counts.make_case("fixed-128", 512, 1), "sm_90")
    tiles = 4 * 3  # documents, and the tiles of each under the diagonal
    assert found.tensor_flops == tiles * (2 + 5) * 2 * 64 * 64 * 128


@pytest.mark.parametrize(("contender", "most_flops"), [("cuda-nondet", 1.15), ("cuda", 1.35)])
def test_a_long_document(contender, most_flops):
    assert 1 <= over_the_floor(contender, "fixed-2048", 2048, 1)[1] <= most_flops
