"""Tensor maps that a kernel copies and changes, as FlashAttention 4 does for each document."""

import struct

import pytest
import torch

from emulator import AccessError, AsyncError, UndefinedError, tensor_map
from tests.emulator.snippets import run

INT32, BFLOAT16 = 3, 9  # of CUtensorMapDataType
# Where things are in `x`, in bytes. The rest of it is rows of 8 words, which count up.
MAP, COPY, ROWS = 0, 128, 256

REPLACE = "tensormap.replace.tile.global_{}.global.b1024.b{} [%d0], {};"
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [%d0], 128;"


def load_box(changes, fences=RELEASE + ACQUIRE, copied_bytes=64):
    """Loads a box of 4 x 4 words through a changed copy of the map of an 8 x 8 tensor."""
    memory = torch.full((256,), -1, dtype=torch.int32)
    memory[ROWS // 4 :] = torch.arange(256 - ROWS // 4)
    encoded = tensor_map.encode(INT32, memory.data_ptr() + ROWS, [8, 8], [32], [4, 4])
    memory[:32] = torch.frombuffer(bytearray(encoded), dtype=torch.int32)
    copy = "".join(
        f"ld.global.b64 %d1, [%x + {MAP + at}]; st.global.b64 [%d0 + {at}], %d1;"
        for at in range(0, copied_bytes, 8)
    )
    body = f"""
        add.u64 %d0, %x, {COPY}; {copy} {changes} {fences}
        mbarrier.init.shared.b64 [%s + 2048], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [%s + 2048], 64;
        cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [%s], [%d0, {{0, 0}}], [%s + 2048];
        again: mbarrier.try_wait.parity.shared.b64 %p1, [%s + 2048], 0; @!%p1 bra again;
        fence.proxy.async;
        cp.async.bulk.global.shared::cta.bulk_group [%y], [%s], 64;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return run(body, memory, threads=1)[0][:16].view(4, 4)


TENSOR = torch.arange(192, dtype=torch.int32).view(24, 8)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", TENSOR[:4, :4]),
        (f"add.u64 %d2, %x, {ROWS + 48};" + REPLACE.format("address", 64, "%d2"), TENSOR[1:5, 4:]),
        (REPLACE.format("dim", 32, "0, 3"), TENSOR[:4, :4] * (torch.arange(4) < 3)),
        (REPLACE.format("dim", 32, "1, 2"), TENSOR[:4, :4] * (torch.arange(4) < 2)[:, None]),
        (REPLACE.format("stride", 64, "0, 96"), TENSOR[:12:3, :4]),
    ],
    ids=["nothing", "address", "columns", "rows", "stride"],
)
def test_replace_changes_one_field(change, expected):
    assert load_box(change).tolist() == expected.tolist()


@pytest.mark.parametrize("fences", ["", RELEASE, ACQUIRE, ACQUIRE + RELEASE])
def test_a_changed_map_needs_a_release_and_then_an_acquire(fences):
    with pytest.raises(AsyncError, match=r"fence\.proxy\.tensormap"):
        load_box(REPLACE.format("dim", 32, "1, 2"), fences)


@pytest.mark.parametrize(
    "change", [("address", 64, 8), ("dim", 32, "1, 0"), ("stride", 64, "0, 40")], ids=str
)
def test_replace_refuses_what_the_driver_would(change):
    with pytest.raises(UndefinedError, match="forbidden"):
        load_box(REPLACE.format(*change))


def test_memory_that_holds_no_map_is_refused():
    with pytest.raises(UndefinedError, match="no encoded tensor map"):
        load_box("", copied_bytes=0)


def test_a_stride_keeps_its_highest_bits():
    """Row 1 is then far outside every allocation."""
    with pytest.raises(AccessError, match="outside every allocation"):
        load_box(REPLACE.format("stride", 64, f"0, {2**39}"))


@pytest.mark.parametrize(("row", "copies"), [("0", 1), ("%t", 32)])
def test_lanes_that_all_store_one_box_make_one_copy(row, copies):
    tensor = torch.zeros(32, 4, dtype=torch.int32)
    encoded = tensor_map.encode(INT32, tensor.data_ptr(), [4, 32], [16], [4, 1])
    memory = torch.empty(32, dtype=torch.int32)
    memory[:] = torch.frombuffer(bytearray(encoded), dtype=torch.int32)
    body = f"""
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%x, {{0, {row}}}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    _, launch = run(body, memory, tensor, threads=32)
    assert launch.bytes_requested == 16 * copies
    assert tensor.any(dim=1).sum() == copies  # shared memory starts as NaN


def test_the_flags_are_those_that_cute_dsl_writes():
    """0x46522 is the constant in its host code for this map, with an L2 promotion in bit 18."""
    encoded = tensor_map.encode(BFLOAT16, 4096, [128, 9, 2], [512, 256], [64, 64, 1], swizzle=3)
    (flags,) = struct.unpack_from("I", encoded, 8)
    assert flags & ~tensor_map.LARGE_TENSOR_BIT == 0x46522 & ~(1 << 18)


def test_griddepcontrol_waits_for_nothing():
    body = "griddepcontrol.wait; griddepcontrol.launch_dependents; st.global.b32 [%y4], %t;"
    assert run(body)[0][:64].tolist() == list(range(64))
