"""What ptxas made of the mma.sync kernels, for every architecture in the build."""

import re
from functools import cache

import pytest
import triton

from emulator import binaries, build, extension
from packattn.backends.cuda.compiler import find_nvcc

# Two dtypes, three head dims and two score mods. backward_long.cu has two kernels for two head
# dims, and at 128 also a variant with one warpgroup.
KERNELS = {"forward": 12, "backward": 12, "backward_long": 10}
sources = pytest.mark.parametrize("source", KERNELS)


def object_file(source):
    (path,) = (path for path in extension.objects() if path.name == f"sm80_{source}.o")
    return path


def dump(source, *flags):
    return build.run([triton.knobs.nvidia.cuobjdump.path, *flags, str(object_file(source))])


@cache
def machine_code(source):
    kernels = dump(source, "-sass", "-arch=sm_80").split("Function : ")[1:]
    assert len(kernels) == KERNELS[source]
    return {code.split()[0]: code for code in kernels}


@sources
def test_no_spills_and_no_local_memory(source):
    listing = dump(source, "-res-usage")
    usage = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    assert len(usage) == listing.count("Function ") >= KERNELS[source]
    assert set(usage) == {("0", "0")}, listing


@pytest.mark.slow
@sources
def test_no_spills_on_sm_120(source, tmp_path):
    (ptx := tmp_path / "kernels.ptx").write_text(*binaries.embedded_ptx(object_file(source)))
    flags = "-cubin", "-arch=sm_120", "-Xptxas=--warn-on-spills,--warning-as-error"
    build.run([str(find_nvcc()), *flags, str(ptx), "-o", str(tmp_path / "kernels.cubin")])
    assert len(binaries.register_counts(tmp_path / "kernels.cubin")) == KERNELS[source]


@pytest.mark.parametrize("source", ["forward", "backward"])
def test_registers_leave_room_for_two_blocks_or_three(source):
    counts = binaries.register_counts(object_file(source))
    assert {"Li64E" in name for name, _ in counts} == {True, False}, "small and large head dims"
    for (name, _), registers in counts.items():
        assert registers * 128 * (3 if "Li64E" in name and "Softcap" not in name else 2) <= 65536, (
            name
        )


@sources
def test_vectors_move_16_bytes_at_a_time(source):
    """The other accesses are one word: the offsets, the plan, the LSE, delta and dq_accum."""
    (ptx,) = binaries.embedded_ptx(object_file(source))
    assert set(re.findall(r"cp\.async\.c\w\S* \[.*?\], \[.*?\], (\d+)", ptx)) == {"16"}
    assert not re.search(r"\b(ld|st)\.(?!global|shared|param)", ptx), "an access with no space"
    for access in set(re.findall(r"\b(?:ld|st|red|atom)\.global\S*", ptx)):
        assert re.search(
            r"\.v4\.[bsuf]32$|global(\.nc|\.add)?\.f32$|\.nc\.[su]32$|^(st|atom)\.global(\.inc)?\.u32$",
            access,
        )
    for name, code in machine_code(source).items():
        widths = set(re.findall(r"\b(?:LDG|STG|LDGSTS)\.E\S*?\.(U8|S8|U16|S16|64|128)\b", code))
        assert widths == {"128"}, name


@sources
def test_ptxas_knows_that_warps_stay_converged(source):
    """If it cannot prove that, it stops using uniform registers and guards every shuffle."""
    for name, code in machine_code(source).items():
        assert not re.search(r"BRA\.DIV|WARPSYNC", code), name
