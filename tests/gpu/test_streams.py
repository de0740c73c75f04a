"""No sync, CUDA graphs and device-side checks: what only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

import packattn
from packattn import Layout
from packattn.checks.isolation import require_same_bits
from packattn.checks.subject import differentiate

pytestmark = pytest.mark.targets(only=["gpu"], without=["torch"])


def step(subject, inputs, offsets, **options):
    def attend(q, k, v, _):
        return packattn.attention(
            q, k, v, offsets, return_lse=True, backend=subject.backend, **options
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


def test_nothing_waits_for_the_gpu(subject):
    inputs = subject.inputs(512)
    offsets = torch.tensor([0, 100, 500], device=subject.device)
    positions = torch.arange(512, device=subject.device) % 100
    expected = step(subject, inputs, offsets)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(subject, inputs, offsets)
        step(subject, inputs, Layout.from_position_ids(positions, max_documents=8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    require_same_bits(found, expected, "between runs")


def test_a_graph_replays_with_new_offsets(subject):
    inputs = subject.inputs(512)
    offsets = torch.tensor([0, 128, 256, 384, 512], dtype=torch.int32, device=subject.device)
    graph, results = captured(lambda: step(subject, inputs, offsets))
    offsets.copy_(torch.tensor([0, 500, 512, 512, 512]))
    graph.replay()
    require_same_bits(results, step(subject, inputs, offsets), "in a replay")


@pytest.mark.targets(without=["cuda"])
def test_each_replay_draws_a_new_dropout_mask(subject):
    inputs, layout = subject.inputs(64), Layout.from_lengths([64]).to(subject.device)
    graph, results = captured(lambda: step(subject, inputs, layout, dropout_p=0.5))
    graph.replay()
    first = results["out"].clone()
    graph.replay()
    assert not torch.equal(first, results["out"])


def test_capture_refuses_offsets_on_the_host(subject):
    inputs = subject.inputs(8)
    with pytest.raises(RuntimeError, match="cu_seqlens is on the host"):
        captured(lambda: step(subject, inputs, [0, 8]))


def test_inductor(subject):
    torch.compiler.reset()
    inputs, offsets = subject.inputs(200), torch.tensor([0, 30, 190], device=subject.device)
    compiled = torch.compile(packattn.attention, fullgraph=True, dynamic=True)
    found = differentiate(
        lambda q, k, v, _: compiled(q, k, v, offsets, return_lse=True, backend=subject.backend),
        inputs,
        None,
    )
    require_same_bits(found, step(subject, inputs, offsets), "under torch.compile")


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
