"""No sync, CUDA graphs and device-side checks: what only a real GPU can show."""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map

import packattn
from packattn import Layout
from packattn.backend_checks.config import differentiate
from packattn.backend_checks.isolation import require_same_bits
from tests.trees import group, random_tree

pytestmark = pytest.mark.targets(only=["gpu"], without=["torch"])


def step(config, inputs, offsets, **options):
    def attend(q, k, v, _):
        return packattn.attention(
            q, k, v, offsets, return_lse=True, backend=config.backend, **options
        )

    return differentiate(attend, inputs, None)


def captured(function):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def test_nothing_waits_for_the_gpu(config):
    inputs = config.inputs(512)
    offsets = torch.tensor([0, 100, 500], device=config.device)
    positions = torch.arange(512, device=config.device) % 100
    expected = step(config, inputs, offsets)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(config, inputs, offsets)
        step(config, inputs, Layout.from_position_ids(positions, max_documents=8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    require_same_bits(found, expected, "between runs")


def test_a_graph_replays_with_new_offsets(config):
    inputs = config.inputs(512)
    offsets = torch.tensor([0, 128, 256, 384, 512], dtype=torch.int32, device=config.device)
    graph, results = captured(lambda: step(config, inputs, offsets))
    offsets.copy_(torch.tensor([0, 500, 512, 512, 512]))
    graph.replay()
    require_same_bits(results, step(config, inputs, offsets), "in a replay")


@pytest.mark.targets(without=["cuda"])
def test_a_tree_needs_no_sync_and_a_graph_replays_with_another(config):
    inputs, slopes = config.inputs(3000), torch.ones(1, config.heads, device=config.device)
    trees = group(70, [90] * 29), random_tree(0, 30, roots=False)
    layout, other = (tree.layout().to(config.device) for tree in trees)
    expected = step(config, inputs, other, alibi_slopes=slopes)
    graph, results = captured(lambda: step(config, inputs, layout, alibi_slopes=slopes))
    tree_map(lambda old, new: old if old is None else old.copy_(new), layout, other)
    graph.replay()
    require_same_bits(results, expected, "in a replay")


@pytest.mark.targets(without=["cuda"])
def test_each_replay_draws_a_new_dropout_mask(config):
    inputs, layout = config.inputs(64), Layout.from_lengths([64]).to(config.device)
    graph, results = captured(lambda: step(config, inputs, layout, dropout_p=0.5))
    graph.replay()
    first = results["out"].clone()
    graph.replay()
    assert not torch.equal(first, results["out"])


def test_capture_refuses_offsets_on_the_host(config):
    inputs = config.inputs(8)
    with pytest.raises(RuntimeError, match="cu_seqlens is on the host"):
        captured(lambda: step(config, inputs, [0, 8]))


def test_inductor(config):
    torch.compiler.reset()
    inputs, offsets = config.inputs(200), torch.tensor([0, 30, 190], device=config.device)
    compiled = torch.compile(packattn.attention, fullgraph=True, dynamic=True)
    found = differentiate(
        lambda q, k, v, _: compiled(q, k, v, offsets, return_lse=True, backend=config.backend),
        inputs,
        None,
    )
    require_same_bits(found, step(config, inputs, offsets), "under torch.compile")


def test_bad_offsets_on_the_gpu_trip_an_assertion(target):
    program = (
        "import torch, packattn\n"
        "x = torch.zeros(8, 1, 64, dtype=torch.float16, device='cuda')\n"
        "offsets = torch.tensor([0, 5, 3, 8], device='cuda')\n"
        f"packattn.attention(x, x, x, offsets, backend={target.backend!r}).cpu()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "cu_seqlens must not decrease" in done.stdout + done.stderr
