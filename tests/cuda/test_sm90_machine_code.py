"""What ptxas makes of the Hopper kernels. The emulator runs PTX, and cannot see any of this."""

import re
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest
import triton

from emulator import binaries, build, extension
from packattn.backends.cuda.compiler import find_nvcc

PERSISTENT = ["forward", "backward"]


class Compiled(NamedTuple):
    log: str
    kernels: list[str]  # the machine code of each


@cache
def compiled(source):
    """Assembles the shipped PTX again, because the build does not keep what ptxas says."""
    (path,) = (path for path in extension.objects() if path.name == f"sm90_{source}.o")
    (text,) = binaries.embedded_ptx(path)
    with TemporaryDirectory() as directory:
        ptx, cubin = Path(directory, "kernels.ptx"), Path(directory, "kernels.cubin")
        ptx.write_text(text)
        command = [find_nvcc(), "-cubin", "-arch=sm_90a", "-Xptxas=-v", ptx, "-o", cubin]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        listing = build.run([triton.knobs.nvidia.nvdisasm.path, "-c", str(cubin)])
    kernels = re.split(r"^\.text\.\w+:", listing, flags=re.MULTILINE)[1:]
    assert len(kernels) == (12 if source in PERSISTENT else 4), "dtypes, head dims and score mods"
    return Compiled(log, kernels)


@pytest.mark.parametrize("source", [*PERSISTENT, "dq_accum"])
def test_no_spill_and_no_local_memory(source):
    log, kernels = compiled(source)
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert len(re.findall(rf"\b{clean}", log)) == len(kernels), log


@pytest.mark.parametrize("source", PERSISTENT)
def test_wgmma_is_not_serialised(source):
    log, kernels = compiled(source)
    assert not re.search(r"Performance Loss|serialized|injected|\(C75\d\d\)", log), log
    for code in kernels:
        # Serialised code waits for everything after each wgmma.
        assert code.count("HGMMA") >= 2 * code.count("WARPGROUP.DEPBAR") > 0
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code
        assert not re.search(r"\bHMMA", code)


@pytest.mark.parametrize("source", PERSISTENT)
def test_registers_move_to_the_consumers(source):
    """With fewer than 168 at the launch, a consumer would wait for its registers for ever."""
    log, kernels = compiled(source)
    assert "setmaxnreg" not in log
    assert re.findall(r"Used (\d+) registers", log) == ["168"] * len(kernels)
    for code in kernels:
        assert "USETMAXREG.DEALLOC" in code
        assert "USETMAXREG.TRY_ALLOC" in code


@pytest.mark.parametrize("source", PERSISTENT)
def test_tiles_move_by_tma(source):
    kernels = compiled(source).kernels
    assert sum("UTMAREDG" in code for code in kernels) == (4 if source == "backward" else 0)
    for code in kernels:
        assert "UTMALDG.5D" in code
        assert len(re.findall(r"LDGSTS|LDG\.E\.128", code)) <= 1  # an entry of the plan


@pytest.mark.parametrize("source", PERSISTENT)
def test_ptxas_knows_that_warps_stay_converged(source):
    """If it cannot prove that, it stops using uniform registers and guards every shuffle."""
    assert not any("BRA.DIV" in code for code in compiled(source).kernels)


def test_the_softmax_overlaps_the_previous_pv_gemm():
    for code in compiled("forward").kernels:
        (overlapped,) = re.findall(r"gsb0, 0x1(.*?)gsb0, 0x0", code, flags=re.DOTALL)
        assert overlapped.count("MUFU.EX2") >= 64  # a thread's share of 64 x 128 scores
