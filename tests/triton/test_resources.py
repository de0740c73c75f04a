"""What the compiler makes of the Triton kernels, for GPUs that need not be here."""

import itertools
import re

import pytest
import torch

from bench.kernel_resources import compile_kernels, count, prefetch_distance, spills
from emulator.targets import GPU_MODELS

# Dtype, head dim and GQA group. The contract suite compiles these anyway, so they are cached.
TUNED = [(torch.bfloat16, 64, 2), (torch.float16, 128, 1), (torch.bfloat16, 128, 4)]
EVERY_OPTION = {
    "cu_seqlens_k": [0, 8],
    "softcap": 30.0,
    "alibi_slopes": torch.ones(2),
    "sinks": torch.ones(2),
    "dropout_p": 0.1,
    "return_lse": True,
}
IN_A_TREE = EVERY_OPTION | {"cu_seqlens_k": None, "tree": True}
OPTION_SETS = {"none": {}, "all": EVERY_OPTION, "all in a tree": IN_A_TREE} | {
    name: {name: value} for name, value in EVERY_OPTION.items()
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
    ("arch", "dtype", "head_dim", "group"),
    sweep(
        ["sm_80", "sm_90"],
        [torch.bfloat16, torch.float16],
        [64, 128, 256],
        [1, 2, 3, 4, 7],
        quick=[(arch, *shape) for arch in ("sm_80", "sm_90") for shape in TUNED],
    ),
)
def test_the_tuned_kernels(arch, dtype, head_dim, group):
    kernels = compile_kernels(arch, dtype, head_dim, group)
    assert len(kernels) == (5 if group == 1 else 3)
    for kernel in kernels:
        code = list(kernel.machine_code.values())
        assert kernel.shared_memory <= GPU_MODELS[arch].shared_memory
        assert bool(kernel.mainloops) == (kernel.name != "preprocess"), kernel.name
        if arch == "sm_90" and kernel.name in ("forward", "backward"):
            assert any("HGMMA" in text for text in code)
        # Offsets and row statistics are 4 bytes wide. Nothing moves in 2 or 8.
        moves = [text for text in code if re.search(r"\b(LDG|STG|LDGSTS)\.", text)]
        assert any(".128" in text for text in moves)
        assert not [text for text in moves if re.search(r"(LDG|STG)\S*\.([US]16|64)\b", text)]
        for loop in kernel.mainloops:
            assert spills(loop) == 0, kernel.name
            assert count(r"\bLDG\b", loop) == 0, f"{kernel.name} waits for a load in a loop"
            assert prefetch_distance(loop) >= 1, kernel.name


@pytest.mark.parametrize(
    ("arch", "head_dim", "group"),
    sweep(
        ["sm_80", "sm_90"], [64, 128, 256], [1, 2, 4, 7], quick=[("sm_80", 64, 2), ("sm_90", 64, 2)]
    ),
)
def test_the_loop_over_a_trees_runs_costs_its_mainloops_nothing(arch, head_dim, group):
    forward, _, backward = compile_kernels(arch, torch.bfloat16, head_dim, group, tree=True)
    for kernel in forward, backward:
        assert kernel.mainloops
        assert kernel.shared_memory <= GPU_MODELS[arch].shared_memory
        assert arch == "sm_80" or not re.search(r"serialized|\(C75\d\d\)", kernel.ptxas_log)
        for loop in kernel.mainloops:
            assert spills(loop) == count(r"\bLDG\b", loop) == 0, kernel.name
            assert prefetch_distance(loop) >= 1, kernel.name


@pytest.mark.parametrize(
    ("head_dim", "options"),
    sweep([64, 128, 256], OPTION_SETS, quick=[(128, "none")]),
)
def test_wgmma_is_not_serialised_and_every_loop_prefetches(head_dim, options):
    kernels = compile_kernels("sm_90", torch.float16, head_dim, **OPTION_SETS[options])
    for kernel in kernels:
        assert all(prefetch_distance(loop) >= 1 for loop in kernel.mainloops), kernel.name
    on_wgmma = [kernel for kernel in kernels if count("HGMMA", kernel.machine_code.values())]
    assert on_wgmma
    for kernel in on_wgmma:
        code = kernel.machine_code.values()
        assert "Used " in kernel.ptxas_log
        assert not re.search(r"serialized|\(C75\d\d\)", kernel.ptxas_log), kernel.ptxas_log
        assert count("HGMMA", code) >= 2 * count("WARPGROUP.DEPBAR", code) > 0


def test_the_prefetch_distance_of_two_and_of_three_stages():
    body = ["HMMA", "HMMA", "LDGSTS", "LDGDEPBAR"]
    assert prefetch_distance(["DEPBAR.LE SB0, 0x0", *body]) == 0
    assert prefetch_distance(["DEPBAR.LE SB0, 0x1", *body]) == 1
    assert prefetch_distance(["LDG.E.128", "STS.128", "BAR.SYNC", "HMMA"]) == 0


@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim"),
    sweep(
        GPU_MODELS,
        [torch.bfloat16, torch.float32],
        [64, 128, 256, 512],
        quick=[
            ("gfx942", torch.bfloat16, 128),
            ("gfx942", torch.bfloat16, 512),
            ("sm_90", torch.float32, 512),
        ],
    ),
)
def test_every_option_fits_in_shared_memory_or_the_head_dim_is_refused(arch, dtype, head_dim):
    if head_dim == 512 and (dtype == torch.float32 or not GPU_MODELS[arch].is_nvidia):
        with pytest.raises(ValueError, match=f"head dims up to 256 in .* on {arch}, .* is 512"):
            compile_kernels(arch, dtype, head_dim)
        return
    kernels = compile_kernels(arch, dtype, head_dim, **EVERY_OPTION)
    assert 0 < max(kernel.shared_memory for kernel in kernels) <= GPU_MODELS[arch].shared_memory


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("arch", GPU_MODELS)
def test_trees_fit_in_shared_memory_with_every_option(arch, head_dim):
    kernels = compile_kernels(arch, torch.bfloat16, head_dim, **IN_A_TREE)
    assert 0 < max(kernel.shared_memory for kernel in kernels) <= GPU_MODELS[arch].shared_memory
