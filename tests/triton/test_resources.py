"""What the compiler makes of the Triton kernels, for GPUs that need not be here."""

import itertools
import re

import pytest
import torch
import triton

from bench.kernel_resources import SHARED_MEMORY, compile_kernels, spills

# The forms that the contract suite compiles anyway come from Triton's cache.
TUNED = [(torch.bfloat16, 64, 2), (torch.float16, 128, 1), (torch.bfloat16, 128, 4)]
EVERY_OPTION = {
    "cu_seqlens_k": [0, 8],
    "softcap": 30.0,
    "alibi_slopes": torch.ones(2),
    "sinks": torch.ones(2),
    "dropout_p": 0.1,
}


def sweep(*axes, quick):
    """Every combination; those not in `quick` are slow."""
    return [
        pytest.param(
            *case, id="-".join(map(str, case)), marks=[pytest.mark.slow] * (case not in quick)
        )
        for case in itertools.product(*axes)
    ]


@pytest.mark.parametrize(
    ("arch", "dtype", "head_size", "group"),
    sweep(
        ["sm_80", "sm_90"],
        [torch.bfloat16, torch.float16],
        [64, 128],
        [1, 2, 4],
        quick=[(arch, *form) for arch in ("sm_80", "sm_90") for form in TUNED],
    ),
)
def test_the_tuned_kernels(arch, dtype, head_size, group):
    kernels = compile_kernels(arch, dtype, head_size, group)
    assert len(kernels) == 4
    for kernel in kernels:
        code = list(kernel.machine_code.values())
        assert kernel.shared_memory <= SHARED_MEMORY[arch]
        assert kernel.inner_loops, f"{kernel.name} has no loop on the tensor cores"
        if arch == "sm_90" and "short" not in kernel.name:
            assert any("HGMMA" in text for text in code)
        # Offsets and row statistics are 4 bytes wide. Nothing moves in 2 or 8.
        moves = [text for text in code if re.search(r"\b(LDG|STG|LDGSTS)\.", text)]
        assert any(".128" in text for text in moves)
        assert not [text for text in moves if re.search(r"(LDG|STG)\S*\.([US]16|64)\b", text)]

    spilling = [kernel.name for kernel in kernels if any(map(spills, kernel.inner_loops))]
    # The one known miss, which docs/kernels.md explains.
    if triton.__version__.startswith("3.6.") and (arch, head_size) == ("sm_80", 128) and group > 1:
        assert spilling == ["backward"]
        pytest.xfail("Triton 3.6 spills in this kernel's loop")
    assert spilling == []


@pytest.mark.parametrize(
    ("arch", "dtype", "head_size"),
    sweep(
        SHARED_MEMORY,
        [torch.bfloat16, torch.float32],
        [64, 128, 256],
        quick=[("sm_89", torch.bfloat16, 256), ("gfx942", torch.bfloat16, 128)],
    ),
)
def test_every_option_fits_in_shared_memory(arch, dtype, head_size):
    kernels = compile_kernels(arch, dtype, head_size, **EVERY_OPTION)
    assert 0 < max(kernel.shared_memory for kernel in kernels) <= SHARED_MEMORY[arch]
