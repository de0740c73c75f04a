"""Every wgmma and TMA copy that we ship is one that Triton's compiler emits too.

tests/emulator/test_calibration.py holds all opcodes to such a rule. Here the match is exact: the
width, where A comes from, and which operands are transposed.
"""

import re

import pytest
import torch

from tests.emulator import triton_boxes
from tests.emulator.triton_gemms import BF16, Gemm
from tests.targets import Target

HOPPER = Target("cuda", "emulated", "sm_90")

# A K of 64 gives the 128-byte swizzle. With "B", operand B is K-major.
GEMMS = [
    *(Gemm("sm_90", "registers", BF16, (64, n, 64), "B") for n in (32, 64)),  # Q K^T
    *(Gemm("sm_90", "registers", BF16, (64, n, 64)) for n in (64, 128)),  # P V
    *(Gemm("sm_90", "tma", BF16, (64, n, 64), "B") for n in (32, 64)),  # K Q^T
    *(Gemm("sm_90", "tma-add", BF16, (64, n, 64), "A") for n in (64, 128)),  # dS K
]


def variants(statements):
    found = set()
    for statement in statements:
        opcode = re.sub(r"::(cta|cluster)|\.tile", "", statement.opcode)
        if opcode.startswith("wgmma.mma_async"):
            signs_and_transposes = (operand.terms for operand in statement.operands[4:])
            found.add((opcode, len(statement.operands[1].terms), *signs_and_transposes))
        elif ".bulk.tensor" in opcode:
            found.add((opcode,))
    return found


@pytest.fixture(scope="module")
def calibrated():
    launches = []
    for result, expected, launch in [*(p.run() for p in GEMMS), triton_boxes.run("above")]:
        assert torch.equal(result, expected)
        launches.append(launch)
    return variants(statement for launch in launches for statement in launch.executed)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_triton_emits_every_variant_that_we_ship(calibrated, head_dim):
    config = HOPPER.config(head_dim=head_dim, heads=1)
    with HOPPER.running() as gpu:
        config.run(config.inputs(9), [0, 9])
    shipped = variants(s for launch in gpu.launches for s in launch.program.entry.body.statements)
    assert len(shipped) == 6 + 2  # of wgmma, and of TMA copies
    assert shipped - calibrated == set()
