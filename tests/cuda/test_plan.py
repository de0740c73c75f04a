"""Chunks and the plan: every pair is visited once, and the order of work changes no bit."""

import pytest
import torch

import emulator
from bench import schedules
from packattn import Layout
from packattn.arguments import build_call
from packattn.backend_checks import counting, isolation
from packattn.backends import cuda
from packattn.backends import gpu as devices

emulated = pytest.mark.targets(only=["cuda-sm_80", "cuda-sm_90"])
archs = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])


@emulated
@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (70, 0), (3, 140), (0, -1)], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (6, 1), (9, 3)])
def test_chunks_visit_every_pair_once(target, heads, kv_heads, window):
    config, layout = target.config(heads=heads, kv_heads=kv_heads), Layout.from_lengths([73, 300])
    counting.check(config, layout, 380, causal=False, window=window)


@emulated
def test_the_order_of_work_changes_no_bit(target, monkeypatch):
    """On one SM the pack has many waves, so no heads take turns and no long document waits."""
    config, layout = target.config(heads=6, kv_heads=2), Layout.from_lengths([150, 780, 9, 70])
    inputs = config.inputs(1020)
    few_waves = config.run(inputs, layout)
    small = devices.driver.describe(config.device)._replace(multiprocessors=1)
    monkeypatch.setattr(devices.driver, "describe", lambda _: small)
    isolation.require_same_bits(config.run(inputs, layout), few_waves, "with the order of work")


@emulated
def test_offsets_that_fall_stay_inside_every_buffer(target, gpu):
    """Their validation may still be in flight. Overlapping documents race, and that is all."""
    q, k, v, d_out, _ = target.config(heads=3).inputs(800)
    call = build_call(q, k, v, [0, 800], deterministic=False, sinks=torch.zeros(3))
    call = call._replace(cu_seqlens_q=torch.tensor([0, 800, 20, 790, 0, 300], dtype=torch.int32))
    with emulator.simulated_gpu(target.arch) as simulated:  # it checks bounds, and not races
        cuda.backward(call, *cuda.forward(call), d_out, None)
    assert sum(launch.tensor_flops > 0 for launch in simulated.launches) >= 2


def backward(arch, workload, shape, tokens=4096):
    case = schedules.make_case(workload, tokens, shape)
    launches = schedules.simulate("cuda", case, arch)[1]
    return schedules.Schedule.of(launches, case.backward_cost.bytes)


@archs
def test_a_small_model_keeps_the_gpu_busy(arch):
    assert backward(arch, "gsm8k", "14/2x64").busy_share >= 0.79


@archs
def test_few_jobs_are_empty_on_the_shortest_documents(arch):
    assert backward(arch, "sst2", "14/2x64").empty_share < 0.25


@pytest.mark.slow
@archs
@pytest.mark.parametrize(
    ("workload", "tokens", "most"), [("gsm8k", 4096, 1.15), ("openchat", 16384, 1.7)]
)
def test_dram_traffic_stays_near_the_floor(arch, workload, tokens, most):
    assert backward(arch, workload, "32/8x128", tokens).dram_over_floor <= most
