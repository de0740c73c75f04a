"""Code that others wrote gives the right numbers, and our kernels use nothing that it does not.

An emulator and a kernel from one author can share a misreading of the manual. Triton's compiler,
CuTe and CUTLASS are known to work on the hardware. A check that fired on them would fail here too.
"""

import re
from functools import cache
from unittest import mock

import pytest
import torch

import emulator
import packattn
from emulator import ptx, triton_driver
from emulator.program import Program
from tests.emulator import cute_gemms, triton_boxes, triton_rows
from tests.emulator.scalar_models import MODELS
from tests.emulator.triton_gemms import GEMMS, Gemm

needs_cute = pytest.mark.slow  # nvcc takes over three minutes on CuTe and CUTLASS

triton_gemm = cache(Gemm.run)
triton_box = cache(triton_boxes.run)
triton_statistics = cache(triton_rows.run)


@cache
def cute_kernel(name):
    return cute_gemms.KERNELS[name](name)


@pytest.mark.parametrize("gemm", GEMMS, ids=str)
def test_triton_gemm_is_exact(gemm):
    result, expected, launch = triton_gemm(gemm)
    assert torch.equal(result, expected)
    used = " ".join(variants(launch.executed))
    assert ("wgmma" if gemm.arch == "sm_90" else "mma.sync") in used
    assert ("bulk.tensor" in used) == gemm.feed.startswith("tma")
    if (gemm.arch, gemm.feed) == ("sm_90", "registers"):
        assert "A in registers" in used


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_triton_reductions_match_torch(arch):
    for result, expected in triton_statistics(arch)[0]:
        torch.testing.assert_close(result, expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize("zeros", ["above", "below"])
def test_triton_short_box_is_filled_with_zeros(zeros):
    result, expected, _ = triton_box(zeros)
    assert torch.equal(result, expected)


@needs_cute
@pytest.mark.parametrize("name", cute_gemms.KERNELS)
def test_cute_kernel_is_exact(name):
    result, expected, _ = cute_kernel(name)
    assert torch.equal(result, expected)


@needs_cute
def test_every_swizzle_is_calibrated_in_every_use():
    assert len({layout for launch in calibration() for layout in launch.layouts}) == 6 * 4


@pytest.mark.parametrize(
    ("index", "removed", "error"),
    [
        (0, r"bar\.sync", (emulator.RaceError, emulator.AsyncError)),
        (2, r"bar\.sync", emulator.RaceError),
        (0, r"cp\.async\.wait_group", emulator.AsyncError),
        (6, r"wgmma\.wait_group", emulator.AsyncError),
        (8, r"fence\.proxy", emulator.AsyncError),
        (15, r"mbarrier\.arrive", emulator.DeadlockError),
        (15, r"cp\.async\.bulk\.wait_group", emulator.AsyncError),
    ],
)
def test_triton_gemm_fails_without_its_synchronisation(index, removed, error):
    entry = triton_gemm(GEMMS[index])[2].program.entry
    text, count = re.subn(rf"(@!?%\w+\s+)?{removed}[^;]*;", "", entry.module.text)
    assert count
    broken = Program(ptx.PtxModule(text).entries[entry.name])
    with mock.patch.object(triton_driver, "_program", return_value=broken), pytest.raises(error):
        GEMMS[index].run()


def variants(statements):
    """Opcodes, less the spellings and hints that change nothing in what an instruction does."""
    result = set()
    for statement in statements:
        variant = re.sub(
            r"::(cta|cluster)|\.L[12]::\w+|\.(tile|nc|ca|cg|uni)\b", "", statement.opcode
        )
        variant = re.sub(r"(\.x\d)(\.trans)?(\.m8n8)", r"\3\1\2", variant)  # CuTe's order, to PTX's
        if variant.startswith("wgmma.mma_async"):
            in_registers = len(statement.operands[1].terms) > 1
            negates = any(operand.terms != ("1",) for operand in statement.operands[4:6])
            variant = re.sub(r"n\d+k", "nNk", variant) + ", A in registers" * in_registers
            variant += ", negated" * negates
        if variant.startswith(("ld.", "st.")):
            variant = re.sub(r"\.[usf](32|64)$|\.u(8|16)$", lambda m: f".b{m[1] or m[2]}", variant)
        result.add(variant)
    return result


def calibration():
    return [
        *(triton_gemm(gemm)[2] for gemm in GEMMS),
        *(triton_statistics(arch)[1] for arch in ("sm_80", "sm_90")),
        triton_box("above")[2],
        *(cute_kernel(name)[2] for name in cute_gemms.KERNELS),
    ]


# Instructions that our kernels may use although no calibration kernel executes them, and why.
EXCEPTIONS = {
    r"(ld|st)\.(global|shared|local)(\.v[24])?\.b\d+": (
        "it has no layout, and test_instructions.py sends every width through every space"
    ),
    r"red\.global\.add\.f32": (
        "it is the atom that Triton's kernel executes, less the result; see test_instructions.py"
    ),
    r"vote\.sync\.ballot\.b32": "Triton emits no vote; test_instructions.py checks it directly",
    r"bar\.arrive": "it is bar.sync less the wait; test_instructions.py hands data over with it",
    r"ld\.param\.b8": "it reads a flag, by the code that test_instructions.py runs in other spaces",
    r"bar\.red\.popc\.u32": "Triton emits no bar.red; test_instructions.py checks it directly",
    r"atom\.shared\.add\.u32": "it is the atom that Triton's kernel executes, in another space",
    r"atom\.global\.inc\.u32": "Triton emits no inc; test_instructions.py checks how it wraps",
}


@needs_cute
@pytest.mark.targets(only=["emulated"])
def test_our_kernels_use_only_calibrated_forms(config, gpu):
    attend(config)
    assert uncalibrated(gpu.launches) == set()


@needs_cute
@pytest.mark.targets(only=["emulated"], without=["cuda"])
def test_trees_use_only_calibrated_forms(config, gpu):
    config.run(config.inputs(8), packattn.Layout.from_groups([(4, [2, 2])]))
    assert uncalibrated(gpu.launches) == set()


@needs_cute
@pytest.mark.targets(only=["cuda"], without=["gpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wide_cuda_kernels_use_only_calibrated_forms(target, gpu, dtype):
    attend(target.config(dtype, head_dim=128))
    assert uncalibrated(gpu.launches) == set()


@pytest.mark.slow
@pytest.mark.targets(only=["emulated"], without=["cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_option_uses_only_calibrated_forms(target, gpu, dtype):
    numbers = {"alibi_slopes": torch.ones(2), "sinks": torch.ones(2), "softcap": 5.0}
    attend(target.config(dtype), window=(9, 0), dropout_p=0.1, **numbers)
    assert uncalibrated(gpu.launches) == set()


def attend(config, **options):
    q, k, v = (
        torch.ones(800, heads, config.head_dim, dtype=config.dtype, requires_grad=True)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    )
    offsets = [0, 9, 800]
    for deterministic in True, False:
        out = packattn.attention(
            q, k, v, offsets, backend=config.backend, deterministic=deterministic, **options
        )
        out.backward(out)


def uncalibrated(launches):
    """A scalar instruction has no layout to misread. It may be held to a model instead."""
    assert launches
    known = variants(statement for launch in calibration() for statement in launch.executed)
    known |= {model.opcode for model in MODELS}
    used = variants(s for launch in launches for s in launch.program.entry.body.statements)
    return {
        variant for variant in used - known if not any(re.fullmatch(p, variant) for p in EXCEPTIONS)
    }
