"""Edge cases of the Hopper kernels: partial tiles, pack GQA, pipelines and the tile scheduler."""

import re
from itertools import accumulate

import pytest
import torch

from emulator import tensor_map
from packattn import Layout, backends
from packattn.arguments import build_call
from packattn.backend_checks import accuracy, counting, isolation
from packattn.backend_checks.config import Inputs
from packattn.backends import gpu as devices
from tests.contract.helpers import cut, matches_reference
from tests.targets import Target

HOPPER = Target("cuda", "emulated", "sm_90")
MASKS = [
    {},
    {"causal": False},
    {"window": (0, 0)},
    {"window": (70, 0)},
    {"window": (5, 130), "causal": False},
    {"window": (0, -1), "causal": False},
]


@pytest.fixture
def hopper(request):
    with HOPPER.running(seed=len(request.node.name)) as gpu:
        yield gpu


def set_multiprocessors(monkeypatch, count):
    smaller = devices.driver.describe(torch.device("cpu"))._replace(multiprocessors=count)
    monkeypatch.setattr(devices.driver, "describe", lambda _: smaller)


def cumulative(lengths):
    return [0, *accumulate(lengths)]


def kernels(gpu):
    return [re.search(r"(\w+)_kernel", launch.name)[1] for launch in gpu.launches]


def test_sm_90_runs_the_wgmma_kernels(hopper):
    config = HOPPER.config(heads=8, kv_heads=8)
    config.run(config.inputs(80), [0, 80])
    assert kernels(hopper) == ["plan", "forward", "preprocess", "backward"]
    assert all("sm90" in launch.name for launch in hopper.launches if launch.tensor_flops)
    hopper.launches.clear()
    config = HOPPER.config(heads=3)
    config.run(config.inputs(800), [0, 800], deterministic=False)
    assert kernels(hopper)[2:] == ["preprocess", "backward", "sum_partials", "postprocess"]


@pytest.mark.parametrize("options", MASKS, ids=str)
@pytest.mark.parametrize("group", [1, 4, 7])
def test_every_pair_at_the_edges_of_narrow_steps_tiles_and_work_tiles(hopper, group, options):
    lengths = [8, 9, 32, 33, 64, 65, 96, 97, 128, 129, 193, 257]
    counting.check(HOPPER.config(heads=group), cumulative(lengths), sum(lengths), **options)


@pytest.mark.parametrize("options", [{}, {"window": (9, 40), "causal": False}], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(3, 1), (12, 2), (7, 1), (5, 1), (13, 1), (33, 1), (8, 4), (16, 1)]
)
def test_gqa_groups_pack_into_head_sets(hopper, heads, kv_heads, options):
    config = HOPPER.config(heads=heads, kv_heads=kv_heads)
    accuracy.check(config, cumulative([1, 0, 21, 150]), 180, **options)


def test_a_group_with_more_heads_than_a_tile_has_rows(hopper):
    accuracy.check(HOPPER.config(heads=128), cumulative([1, 6]), 9)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_no_bit_depends_on_the_number_of_blocks(monkeypatch, head_dim):
    """One block reuses every pipeline stage many times, and 132 have at most one work tile each."""
    config = HOPPER.config(head_dim=head_dim)
    cu_seqlens = cumulative([5, 0, 0, 70, 20, 20, 300, 0, 1, 40, 130, 64, 3])
    inputs = config.inputs(cu_seqlens[-1] + 140)
    with HOPPER.running() as gpu:
        expected = matches_reference(config, inputs, cu_seqlens)
        assert all(launch.grid[0] > 7 for launch in gpu.launches if launch.tensor_flops)
    for seed, blocks in enumerate([1, 1, 1, 2, 7]):
        with HOPPER.running(seed) as gpu:
            set_multiprocessors(monkeypatch, blocks)
            isolation.require_same_bits(config.run(inputs, cu_seqlens), expected, f"on {blocks}")
            assert {launch.grid[0] for launch in gpu.launches if launch.tensor_flops} == {blocks}


@pytest.mark.parametrize("group", [1, 5])
def test_a_pipeline_stage_keeps_nothing_of_the_document_before(hopper, monkeypatch, group):
    set_multiprocessors(monkeypatch, 1)
    layout = Layout.from_lengths([128, 1, 200, 30, 64, 33, 129, 5, 140, 17])
    for head_dim in 64, 128:
        isolation.check(HOPPER.config(head_dim=head_dim, heads=group), layout, 760)


@pytest.mark.parametrize("group", [1, 6])
def test_a_partial_tile_reads_nothing_outside_its_document(hopper, group):
    """Against a pack of padding alone, the bytes touched grow only by the document's inputs."""
    config, length = HOPPER.config(head_dim=128, heads=group), 5
    inputs = config.inputs(200)
    for ids in [0] * 200, [0] * 90 + [1] * length + [0] * 105:
        config.run(inputs, Layout.from_segment_ids(ids))
    main = [x.bytes_touched for x in hopper.launches if "sm90" in x.name]
    forward, backward = main[2] - main[0], main[3] - main[1]
    row = 2 * config.head_dim
    assert 0 <= forward - length * row * (group + 2) < row
    assert 0 <= backward - length * row * (3 * group + 2) < row + 64 * group


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"heads": 1, "head_dim": 128}, {}),
        ({"heads": 3}, {"window": (770, 0)}),
        ({"heads": 4, "kv_heads": 2, "dtype": torch.float16}, {"causal": False}),
    ],
    ids=str,
)
def test_long_documents_accumulate_dq(hopper, monkeypatch, shape, options):
    """One ends with a single key for one consumer, and one with a partial tile for the second."""
    set_multiprocessors(monkeypatch, 3)
    config, cu_seqlens = HOPPER.config(**shape), cumulative([3, 769, 0, 150, 870])
    inputs = config.inputs(cu_seqlens[-1] + 9)
    d_lse = torch.randn(config.heads, len(inputs.q), generator=torch.Generator().manual_seed(0))
    inputs = inputs._replace(d_lse=d_lse)
    results = config.run(inputs, cu_seqlens, deterministic=False, **options)
    assert "postprocess" in kernels(hopper)
    accuracy.compare(results, inputs, cu_seqlens, **options)


def test_nan_stays_out_of_the_dq_accum_of_a_long_document(hopper, monkeypatch):
    set_multiprocessors(monkeypatch, 1)
    config, cu_seqlens = HOPPER.config(), cumulative([770, 775, 780])
    inputs, kept = config.inputs(cu_seqlens[-1]), slice(770, 1545)
    for x in inputs.q, inputs.k, inputs.v, inputs.d_out:
        x[: kept.start] = x[kept.stop :] = torch.nan
    found = isolation.rows(config.run(inputs, cu_seqlens, deterministic=False), kept)
    accuracy.compare(found, cut(inputs, kept.start, kept.stop), [0, 775])


@pytest.mark.parametrize("cu_seqlens", [[0, 900, 5000], [-7, 300, 810], [40, 850, 850]], ids=str)
def test_cu_seqlens_out_of_range_stay_inside_every_buffer(hopper, cu_seqlens):
    """Their validation may still be in flight. The emulator refuses any access outside a tensor."""
    config = HOPPER.config(heads=1)
    inputs = config.inputs(900)
    call = build_call(inputs.q, inputs.k, inputs.v, [0, 1, 900])._replace(
        cu_seqlens_q=torch.tensor(cu_seqlens, dtype=torch.int32), deterministic=False
    )
    cuda = backends.BACKENDS["cuda"]
    out, lse = cuda.forward(call)
    d_q = cuda.backward(call, out, lse, inputs.d_out, None).q
    documents = slice(max(cu_seqlens[0], 0), None)
    assert out[documents].isfinite().all()
    assert d_q[documents].isfinite().all()


def test_no_tensor_map_has_a_stride_of_zero(hopper, monkeypatch):
    strides, encode = [], tensor_map.encode

    def recording(data_type, address, sizes, steps, *rest, **options):
        strides.extend(steps)
        return encode(data_type, address, sizes, steps, *rest, **options)

    monkeypatch.setattr(tensor_map, "encode", recording)
    config = HOPPER.config()
    q, k, v, d_out, _ = config.inputs(9)
    matches_reference(config, Inputs(q[:, :1].expand_as(q), k, v[:1].expand_as(v), d_out), [0, 9])
    accuracy.check(config, [0, 1], 1)
    assert min(strides) > 0
