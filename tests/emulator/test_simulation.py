"""The simulator, on kernels whose schedule can be worked out by hand, and against the emulator."""

import pytest
import torch
import triton
import triton.language as tl

import emulator
from bench import schedules
from bench.contenders import CONTENDERS
from emulator.targets import TARGETS

SMS = TARGETS["sm_80"].multiprocessors
BLOCK = 4096


@triton.jit
def _copy(source, target, steps):
    for step in range(steps):
        offsets = step * 4096 + tl.arange(0, 4096)
        tl.store(target + offsets, tl.load(source + offsets))


@triton.jit
def _by_block(source, target, steps):
    _copy(source, target, tl.load(steps + tl.program_id(0)))


@triton.jit
def _by_ticket(source, target, steps, counter, tickets):
    ticket = tl.atomic_add(counter, 1, sem="relaxed")
    while ticket < tickets:
        _copy(source, target, tl.load(steps + ticket))
        ticket = tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def _read_twice(source, target, steps):
    total = tl.zeros([4096], tl.float32)
    for step in range(2 * steps):
        total += tl.load(source + step % steps * 4096 + tl.arange(0, 4096))
    tl.store(target + tl.arange(0, 4096), total)


def simulate(kernel, blocks, steps, *more):
    source, target = torch.zeros(2, max(steps) * BLOCK)
    with emulator.simulated_gpu("sm_80") as gpu:
        kernel[(blocks,)](source, target, torch.tensor(steps).int(), *more, num_warps=8)
    return gpu.launches[0]


@pytest.mark.parametrize(("blocks", "share"), [(SMS, 1), (SMS // 4, 1 / 4), (SMS + 1, 109 / 216)])
def test_equal_blocks_fill_the_gpu_in_waves(blocks, share):
    assert simulate(_by_block, blocks, [8] * blocks).busy_share == pytest.approx(share)


def test_a_heavy_ticket_costs_more_when_it_comes_last():
    light = [2] * (10 * SMS)
    first, last = (
        simulate(_by_ticket, SMS, steps, torch.zeros(1).int(), len(steps))
        for steps in ([20, *light], [*light, 20])
    )
    assert first.busy_share > 0.9
    assert last.busy_share < 0.6


def test_blocks_and_tickets_without_work_are_empty():
    steps = [1, 0, 0, 2] * SMS
    blocks = simulate(_by_block, len(steps), steps)
    tickets = simulate(_by_ticket, 3, steps, torch.zeros(1).int(), len(steps))
    assert (blocks.jobs, blocks.empty_jobs) == (tickets.jobs, tickets.empty_jobs) == (432, 216)


@pytest.mark.parametrize(("mebibytes", "reads"), [(19, 1), (21, 2)])
def test_a_sweep_is_read_again_once_it_outgrows_half_of_l2(mebibytes, reads):
    source = torch.zeros(mebibytes * 2**18)
    with emulator.simulated_gpu("sm_80") as gpu:
        _read_twice[(1,)](source, torch.zeros(BLOCK), len(source) // BLOCK, num_warps=1)
    assert gpu.launches[0].dram_bytes == reads * source.nbytes + 4 * BLOCK


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
@pytest.mark.parametrize("contender", ["triton", "cuda"])
def test_a_skeleton_does_the_work_of_its_kernel(contender, arch):
    case = schedules.make_case("gsm8k", 600, "4/1x128")
    with emulator.gpu(arch) as gpu:
        list(CONTENDERS[contender](case, case.inputs()))
    forward, backward = schedules.simulate(contender, case, arch)
    for simulated, emulated in zip([*forward, *backward], gpu.launches, strict=True):
        assert simulated.tensor_flops == emulated.tensor_flops
        # More blocks take part, and each draws its own last ticket.
        assert simulated.bytes_requested == pytest.approx(emulated.bytes_requested, abs=8 * 132)
        assert simulated.dram_bytes <= emulated.bytes_touched
