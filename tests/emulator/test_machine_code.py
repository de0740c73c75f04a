"""The count of machine instructions, held to what the PTX is known to have done."""

import math
import re

import pytest

from emulator import machine_code
from tests.emulator.snippets import run
from tests.emulator.triton_gemms import GEMMS


def total(pattern, issued):
    return sum(count for opcode, count in issued.items() if re.match(pattern, opcode))


def tensor_flops(issued):
    """From the shapes in the opcodes, as HMMA.16816 and HGMMA.64x128x16, which four warps share."""
    flops = 2 * 16 * 8 * 16 * total(r"HMMA\.16816", issued)
    for opcode, count in issued.items():
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", opcode):
            flops += 2 * math.prod(map(int, shape.groups())) // 4 * count
    return flops


def sum_of_exponentials(steps, padding=""):
    """Two warps loop over `x`, as often as its word `steps` says."""
    body = f"""
        ld.global.u32 %r1, [%x + {4 * steps}];
        mov.b32 %r2, 0;
        again:
        ld.global.b32 %r3, [%x4];
        {padding}
        ex2.approx.ftz.f32 %r3, %r3;
        add.f32 %r2, %r2, %r3;
        add.u64 %x4, %x4, 4;
        sub.u32 %r1, %r1, 1;
        setp.gt.s32 %p1, %r1, 0;
        @%p1 bra again;
        st.global.b32 [%y4], %r2;"""
    return run(body)[1]


def test_a_loop_counts_once_for_each_pass_however_ptxas_unrolls_it():
    issued = machine_code.issued(sum_of_exponentials(290))
    assert total(r"MUFU\.EX2", issued) == pytest.approx(2 * 290, rel=0.05)
    assert total("STG", issued) == 2


def test_what_ptxas_folds_away_is_not_counted():
    plain, padded = (sum_of_exponentials(9, "mov.b32 %r3, %r3;\n" * n) for n in (0, 20))
    assert padded.instructions == plain.instructions + 2 * 9 * 20
    assert machine_code.issued(padded).total() <= 1.1 * machine_code.issued(plain).total()


@pytest.mark.parametrize("gemm", [GEMMS[0], GEMMS[6]], ids=str)
def test_the_machine_code_of_a_gemm_does_its_flops(gemm):
    _, _, launch = gemm.run()
    assert tensor_flops(machine_code.issued(launch)) == launch.tensor_flops
