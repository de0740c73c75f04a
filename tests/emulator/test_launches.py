"""What the driver would refuse, what the counters count, and what `emulator.gpu` sets up."""

import pytest
import torch
import triton
import triton.language as tl

import emulator
import packattn
from emulator import LaunchError, NotEmulatedError, tensor_map
from packattn.backends import gpu as packattn_gpu
from tests.emulator import cuda_sources
from tests.emulator.snippets import run
from tests.emulator.triton_gemms import GEMMS

PORTABLE = {"target": "sm_80"}


@pytest.mark.parametrize(
    ("allowed", "refused", "message"),
    [
        ({"threads": (32, 32, 1)}, {"threads": (32, 33, 1)}, "1056 threads"),
        ({"threads": (1, 1, 64)}, {"threads": (1, 1, 65)}, r"the block is \(1, 1, 65\)"),
        ({"blocks": (1, 9, 1)}, {"blocks": (1, 65_536, 1)}, "the grid is"),
        ({"blocks": 1}, {"blocks": 2**31}, "the grid is"),
        ({"blocks": 1}, {"blocks": 0}, "the grid is"),
        ({"threads": 384, "registers": 168}, {"registers": 169}, "169 registers"),
        ({"shared": 232_448}, {"shared": 232_449}, "shared memory"),
        ({"arch": "sm_80", "shared": 166_912, **PORTABLE}, {"shared": 166_913}, "shared memory"),
        ({"arch": "sm_89", "shared": 101_376, **PORTABLE}, {"shared": 101_377}, "shared memory"),
        ({"directives": ".reqntid 64"}, {"threads": 32}, "the kernel requires"),
        ({"directives": ".maxntid 64, 1, 1"}, {"threads": 96}, "the limit is 64"),
        ({"arch": "sm_89", **PORTABLE}, {"target": "sm_90"}, ".target sm_90, which does not run"),
        ({"target": "sm_90a"}, {"arch": "sm_80"}, ".target sm_90a, which does not run"),
    ],
)
def test_launch_over_a_limit_is_refused(allowed, refused, message):
    run("", **allowed)
    with pytest.raises(LaunchError, match=f"snippet: .*{message}"):
        run("", **allowed | refused)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 4104}, "address"),
        ({"sizes": [64] * 6}, "rank"),
        ({"sizes": [64, 0]}, "sizes"),
        ({"sizes": [64, 2**32 + 1]}, "sizes"),
        ({"strides": [136]}, "strides"),
        ({"strides": [2**40]}, "strides"),
        ({"box": [64, 257]}, "box"),
        ({"box": [4, 8], "swizzle": 0}, "multiple of 16"),
        ({"box": [128, 8]}, "over the swizzle"),
        ({"element_strides": [1, 9]}, "element strides"),
        ({"data_type": 1, "fill": 1}, "NaN"),
    ],
)
def test_forbidden_tensor_map_is_refused(change, message):
    good = {"data_type": 9, "address": 4096, "sizes": [64, 9], "strides": [128], "box": [64, 8]}
    assert len(tensor_map.encode(**good, swizzle=3)) == 128
    with pytest.raises(LaunchError, match=message):
        tensor_map.encode(**good | {"swizzle": 3} | change)


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("sin.approx.f32 %r1, %r2;", "sin.approx.f32"),
        ("add.rz.f32 %r1, %r2, %r3;", "add.rz.f32"),  # a modifier is never dropped
        ("mov.u32 %r1, %clock;", "%clock"),
    ],
)
def test_what_is_not_emulated_is_named(statement, name):
    with pytest.raises(NotEmulatedError, match=f"snippet: cannot emulate {name}\n  PTX line 12"):
        run(statement)


def test_bytes_requested_counts_every_access_and_bytes_touched_every_sector_once():
    body = """
        ld.global.b32 %r1, [%x16]; ld.global.b32 %r1, [%x16];
        mad.wide.u32 %d1, %block, 4, %y; @%first st.global.b32 [%d1], %r1;
        @%first red.global.add.u32 [%y + 64], 1;"""
    _, launch = run(body, threads=64, blocks=2)
    assert launch.bytes_requested == 2 * (2 * 64 * 4 + 4 + 4)
    assert launch.bytes_touched == 64 * 16 + 32 + 2 * 32


@pytest.mark.parametrize(
    ("access", "stride", "conflicts"),
    [
        ("ld.shared.b32 %r1, [%r2];", 0, 0),  # a broadcast
        ("ld.shared.b32 %r1, [%r2];", 4, 0),
        ("ld.shared.b32 %r1, [%r2];", 8, 1),
        ("ld.shared.b32 %r1, [%r2];", 128, 31),
        ("ld.shared.b32 %r1, [%r2];", 132, 0),
        ("st.shared.v4.b32 [%r2], {%t, %t, %t, %t};", 16, 0),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r2];", 128, 4 * 7),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r2];", 144, 0),
    ],
)
def test_bank_conflicts(access, stride, conflicts):
    _, launch = run(f"mad.lo.u32 %r2, %t, {stride}, %s; {access}", threads=32, shared=8192)
    assert launch.bank_conflicts == conflicts


def test_instructions_count_once_for_each_warp():
    empty, longer = (run("add.u32 %r1, %t, 1;" * n, threads=96, blocks=2)[1] for n in (0, 5))
    assert longer.instructions - empty.instructions == 5 * 3 * 2


def test_each_statement_counts_the_warps_that_pass_it():
    body = """mov.u32 %r1, 0;
        again: bar.sync 0; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 4; @%p1 bra again;"""
    _, launch = run(body, threads=96, blocks=2)
    assert launch.issued[-6:] == (6, 24, 24, 24, 24, 6)
    assert sum(launch.issued) == launch.instructions


@pytest.mark.parametrize("gemm", [GEMMS[0], GEMMS[6]], ids=str)
def test_counts_of_a_gemm(gemm):
    _, _, launch = gemm.run()
    m, n, k = gemm.tile
    assert launch.name == "loaded_gemm"
    assert launch.tensor_flops == 2 * (2 * m) * (2 * n) * (5 * k)
    assert launch.bytes_touched == 2 * ((2 * m + 2 * n) * (4 * k + 16) + 2 * m * 2 * n)


@triton.jit
def fill(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 1.0)


def test_each_target_gets_its_own_ptx():
    for arch, target in ("sm_80", "sm_80"), ("sm_90", "sm_90a"), ("sm_89", "sm_89"):
        with emulator.gpu(arch) as gpu:
            fill[1,](torch.empty(32), 32, enable_fp_fusion=True)
        assert gpu.launches[0].program.entry.module.target == target


def test_error_in_a_triton_kernel_names_its_source_line():
    with emulator.gpu("sm_80"), pytest.raises(emulator.AccessError, match=r"test_launches.py:\d+"):
        fill[1,](torch.empty(31), 32, enable_fp_fusion=True)


def test_device_assertion_carries_its_message():
    offsets = torch.tensor([0, 5, 3], dtype=torch.int32)
    launcher = packattn.backends.BACKENDS["triton"]
    with emulator.gpu("sm_80"), pytest.raises(emulator.DeviceAssertionError, match="not decrease"):
        launcher.checked_offsets(offsets, None, 8, 8)


def test_fresh_tensors_hold_nan_and_everything_is_put_back():
    def state():
        switch = torch.are_deterministic_algorithms_enabled()
        return packattn_gpu.driver, triton.runtime.driver._active, torch.Tensor.data_ptr, switch

    before = state()
    with emulator.gpu("sm_89"):
        assert torch.empty(100, dtype=torch.bfloat16).isnan().all()
        assert packattn_gpu.driver.describe(torch.device("cpu")).arch == "sm_89"
    assert state() == before


def test_unknown_target_is_refused():
    with pytest.raises(ValueError, match="sm_80, sm_89, sm_90, not 'sm_75'"), emulator.gpu("sm_75"):
        pass


def host_calls():
    return cuda_sources.load("host_calls.cu", "arch=compute_80,code=[compute_80,sm_80]")


def reverse(x, count, shared_bytes=1024, opt_in=False):
    return host_calls().reverse(*cuda_sources.pointers(x), count, shared_bytes, opt_in)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_host_code_launches_its_kernel(arch):
    x = torch.arange(100.0)
    with emulator.gpu(arch) as gpu:
        assert reverse(x, 100, 60_000, opt_in=True) == 0
    assert x.tolist() == list(range(99, -1, -1))
    assert gpu.launches[0].name == "reverse_row"
    assert gpu.launches[0].program.registers > 0


@pytest.mark.parametrize(
    ("attribute", "value", "runs"),
    [(6, 1, True), (2, 0, True), (2, 1, False), (4, 2, False)],
    ids=["programmatic", "not cooperative", "cooperative", "clusters"],
)
def test_a_launch_attribute_is_harmless_or_refused(attribute, value, runs):
    x = torch.arange(2.0)
    with emulator.gpu("sm_90"):
        error = host_calls().reverse_with_attribute(*cuda_sources.pointers(x), 2, attribute, value)
    assert (error, x.tolist()) == ((0, [1, 0]) if runs else (801, [0, 1]))


def test_blocks_may_store_one_value_to_one_place_only_if_allowed():
    same, different = (f"@%first st.global.b32 [%y], {value};" for value in ("7", "%block"))
    assert run(same, blocks=2, allows_equal_stores=True)[0][0] == 7
    for body, allows in (same, False), (different, True):
        with pytest.raises(emulator.RaceError, match="another block"):
            run(body, blocks=2, allows_equal_stores=allows)


def test_error_that_host_code_drops_is_still_raised():
    with pytest.raises(emulator.AccessError, match="thread 100"), emulator.gpu("sm_80"):
        reverse(torch.arange(100.0), 101)


def test_large_shared_memory_needs_the_opt_in():
    with pytest.raises(LaunchError, match="allows 49152"), emulator.gpu("sm_89"):
        reverse(torch.arange(100.0), 100, 49_153)


def test_memset_stays_inside_its_allocation():
    x = torch.ones(4)
    with emulator.gpu("sm_80"):
        host_calls().clear(*cuda_sources.pointers(x[2:]), 2)
    with pytest.raises(emulator.AccessError, match="12 bytes"), emulator.gpu("sm_80"):
        host_calls().clear(*cuda_sources.pointers(x[2:]), 3)
    assert x.tolist() == [1, 1, 0, 0]


def test_there_is_no_gpu_outside_the_block():
    x = torch.arange(4.0)
    assert reverse(x, 4) != 0
    assert x.tolist() == [0, 1, 2, 3]
