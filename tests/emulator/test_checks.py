"""Each check stays silent on a correct kernel, and catches one bug planted in it.

In the kernels, <<right|wrong>> marks the bug, and `// here` the line that the error must name.
"""

import re

import pytest
import torch

from emulator import (
    AccessError,
    AsyncError,
    DeadlockError,
    DeviceAssertionError,
    RaceError,
    UndefinedError,
)
from tests.emulator.snippets import correct, line_of, planted, run

NEIGHBOUR = "xor.b32 %r1, %s4, {};"  # 4 for the next lane's word, 128 for the next warp's
MBARRIER = """
    @%first mbarrier.init.shared.b64 [%s + 2048], 1;
    bar.sync 0;"""
BULK_LOAD = """
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s + 2048], {};
    @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes \
        [%s], [%x], 256, [%s + 2048];"""
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p1, [%s + 2048], 0; @!%p1 bra again; }"
BULK_STORE = "@%first cp.async.bulk.global.shared::cta.bulk_group [%y], [%s], 256;"
# B is the first 256 bytes of shared memory, with no swizzle.
DESCRIPTOR = "shr.u32 %r9, %s, 4; cvt.u64.u32 %d1, %r9; or.b64 %d1, %d1, 0x80000;"
WGMMA = (
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
    "{%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, %d1, 0, 1, 1, 0;"
)
START, COMMIT = f"{DESCRIPTOR} wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
FINISH = "wgmma.wait_group.sync.aligned 0;"

# The error, a part of its message, and a kernel for 128 threads.
BUGS = {
    "global load past the end": (AccessError, "thread 127: reads 4 bytes .* offset 4096", """
        ld.global.b32 %r1, [%x4 + <<3584|3588>>];  // here"""),
    "global store before the start": (AccessError, "thread 0: writes 4 bytes .* offset -4", """
        st.global.b32 [%y4 + <<0|-4>>], %t;  // here"""),
    "misaligned global load": (AccessError, "misaligned", """
        ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%x16 + <<16|8>>];  // here"""),
    "shared store past the end": (AccessError, "thread 127: writes 4 bytes at offset 4096", """
        st.shared.b32 [%s4 + <<3584|3588>>], %t;  // here"""),
    "misaligned ldmatrix": (AccessError, "misaligned", """
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s16 + <<16|8>>];  // here"""),
    "local store past the end": (AccessError, "offset 8 of 8 bytes of local memory", """
        .local .align 4 .b8 stack[8];
        st.local.b32 [stack + <<4|8>>], %t;  // here"""),
    "cp.async from outside, not zero-filled": (AccessError, "outside every allocation", """
        cp.async.cg.shared.global [%s16], [%x + 4096], 16, <<0|16>>;  // here"""),

    "read of another warp's write": (RaceError, "no barrier", f"""
        {NEIGHBOUR.format(128)}
        st.shared.b32 [%s4], %t; <<bar.sync 0|bar.warp.sync -1>>; ld.shared.b32 %r2, [%r1]; // here
        """),
    "write over another warp's read": (RaceError, "no barrier", f"""
        {NEIGHBOUR.format(128)}
        ld.shared.b32 %r2, [%r1]; <<bar.sync 0;|>> st.shared.b32 [%s4], %t;  // here"""),
    "read of another lane's write": (RaceError, r"which thread \d+ writes", f"""
        {NEIGHBOUR.format(4)}
        st.shared.b32 [%s4], %t;
        <<bar.warp.sync -1;|>>
        ld.shared.b32 %r2, [%r1];  // here"""),
    "write over a read by the whole warp": (RaceError, "which warp 0 reads", """
        setp.lt.u32 %p1, %t, 32; setp.eq.u32 %p2, %t, 31;
        @%p1 ld.shared.b32 %r2, [%s];
        <<bar.warp.sync -1;|>>
        @%p2 st.shared.b32 [%s], %t;  // here"""),
    "different values stored to one word": (RaceError, "writes .* writes", """
        st.shared.b32 [%s], <<%block|%t>>;  // here"""),
    "store among atomics": (RaceError, "atomically updates", """
        red.shared.add.u32 [%s], 1; <<bar.sync 0;|>> @%first st.shared.b32 [%s], 0;  // here"""),
    "bar.arrive taken for a wait": (RaceError, "no barrier", f"""
        {NEIGHBOUR.format(128)}
        st.shared.b32 [%s4], %t; bar.<<sync|arrive>> 1, 128; ld.shared.b32 %r2, [%r1];  // here
        """),
    "mbarrier used before all see its init": (RaceError, "no barrier", """
        @%first mbarrier.init.shared.b64 [%s], 32;
        <<bar.warp.sync -1;|>>
        setp.lt.u32 %p1, %t, 32;
        @%p1 mbarrier.arrive.shared.b64 _, [%s];  // here"""),
    "global read of another warp's write": (RaceError, "no barrier", """
        st.global.b32 [%y4], %t; xor.b32 %r1, %t, 32; mad.wide.u32 %d1, %r1, 4, %y;
        <<bar.sync 0;|>>
        ld.global.b32 %r2, [%d1];  // here"""),

    "global atomic on another warp's write": (RaceError, "atomically updates .* no barrier", """
        st.global.b32 [%y4], 0; xor.b32 %r1, %t, 32; mad.wide.u32 %d1, %r1, 4, %y;
        <<bar.sync 0;|>>
        red.global.add.u32 [%d1], 1;  // here"""),

    "barrier that too few reach": (DeadlockError, "waits at line .* for a barrier", """
        bar.sync 1, <<128|160>>;  // here"""),
    "shuffle that half a warp skips": (DeadlockError, "the other lanes of its warp", """
        and.b32 %r1, %t, 16; setp.ne.u32 %p1, %r1, 0; @%p1 bra end;
        shfl.sync.bfly.b32 %r2, %t, 1, 31, <<0xffff|-1>>; end: bar.sync 0;  // here"""),
    "expect_tx of too many bytes": (DeadlockError, "do not add up", f"""
        {MBARRIER} {BULK_LOAD.format("<<256|512>>")}
        {WAIT}  // here"""),
    "missing arrival": (DeadlockError, "arrivals at an mbarrier", f"""
        {MBARRIER} <<@%first mbarrier.arrive.shared.b64 _, [%s + 2048];|>>
        {WAIT}  // here"""),
    "more registers than were given up": (DeadlockError, "registers", """
        setmaxnreg.dec.sync.aligned.u32 24;
        setmaxnreg.inc.sync.aligned.u32 <<32|64>>;  // here"""),
    "endless loop": (DeadlockError, "limit of 100000 instructions", """
        mov.u32 %r1, 0;
        top: add.u32 %r1, %r1, 2; setp.ne.u32 %p1, %r1, <<10|11>>; @%p1 bra top;  // here"""),

    "cp.async read one group early": (AsyncError, "a cp.async of thread", """
        cp.async.cg.shared.global [%s16], [%x16], 16; cp.async.commit_group;
        cp.async.commit_group; cp.async.wait_group <<1|2>>; bar.sync 0;
        ld.shared.b32 %r1, [%s4];  // here"""),
    "cp.async never committed": (AsyncError, "a cp.async of thread", """
        cp.async.cg.shared.global [%s16], [%x16], 16; <<cp.async.commit_group;|>>
        cp.async.wait_group 0;
        ld.shared.b32 %r1, [%s16];  // here"""),
    "cp.async awaited after the barrier": (AsyncError, "a cp.async of thread", """
        cp.async.cg.shared.global [%s16], [%x16], 16;
        <<cp.async.wait_all; bar.sync 0;|bar.sync 0; cp.async.wait_all;>>
        ld.shared.b32 %r1, [%s4];  // here"""),
    "cp.async left out of an arrival": (AsyncError, "a cp.async of thread", f"""
        @%first mbarrier.init.shared.b64 [%s + 2048], 128; bar.sync 0;
        cp.async.cg.shared.global [%s16], [%x16], 16;
        <<cp.async.mbarrier.arrive.noinc.shared.b64|mbarrier.arrive.shared.b64 _,>> [%s + 2048];
        {WAIT}
        ld.shared.b32 %r1, [%s4];  // here"""),
    "source of cp.async overwritten": (AsyncError, "a cp.async of warp", """
        cp.async.cg.shared.global [%s16], [%y16], 16; <<cp.async.wait_all;|>>
        st.global.b32 [%y16], %t;  // here"""),
    "TMA load read before its wait": (AsyncError, "a bulk copy writes", f"""
        {MBARRIER} {BULK_LOAD.format(256)} bar.sync 0; <<{WAIT}|>>
        ld.shared.b32 %r1, [%s];  // here"""),
    "TMA load never awaited": (AsyncError, "nobody waited", f"""
        {MBARRIER} {BULK_LOAD.format(256)} <<{WAIT}|>>
        exit;  // here"""),
    "source of a TMA store overwritten": (AsyncError, "a bulk copy of thread 0 reads", f"""
        {BULK_STORE} cp.async.bulk.commit_group; cp.async.bulk.wait_group.read <<0|1>>; bar.sync 0;
        st.shared.b32 [%s4], %t;  // here
        bar.sync 0;"""),
    "TMA store awaited by another thread": (AsyncError, "a bulk copy of thread 0 reads", f"""
        {BULK_STORE} cp.async.bulk.commit_group; setp.eq.u32 %p1, %t, <<0|1>>;
        @%p1 cp.async.bulk.wait_group.read 0; bar.sync 0;
        st.shared.b32 [%s4], %t;  // here
        bar.sync 0;"""),
    "result of a TMA store read early": (AsyncError, "a bulk copy of warp 0 writes", f"""
        {BULK_STORE} cp.async.bulk.commit_group; cp.async.bulk.wait_group<<|.read>> 0; bar.sync 0;
        ld.global.b32 %r1, [%y];  // here"""),
    "exit during a TMA store": (AsyncError, "exits with no wait", f"""
        {BULK_STORE} cp.async.bulk.commit_group; <<cp.async.bulk.wait_group.read 0;|>>
        exit;  // here"""),
    "no proxy fence before a TMA store": (AsyncError, "no fence.proxy.async", f"""
        st.shared.b32 [%s4], %t; <<fence.proxy.async;|>> bar.sync 0;
        {BULK_STORE}  // here
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""),
    "proxy fence before the write": (AsyncError, "no fence.proxy.async", f"""
        fence.proxy.async; st.shared.b32 [%s4], %t; <<fence.proxy.async;|>> bar.sync 0; {START}
        {WGMMA}  // here
        {COMMIT} {FINISH}"""),
    "no proxy fence after cp.async": (AsyncError, "no fence.proxy.async since a cp.async", f"""
        cp.async.cg.shared.global [%s16], [%x16], 16; cp.async.wait_all; bar.sync 0;
        <<fence.proxy.async;|>> {START}
        {WGMMA}  // here
        {COMMIT} {FINISH}"""),
    "no wgmma.fence": (AsyncError, "no wgmma.fence", f"""
        {DESCRIPTOR} <<wgmma.fence.sync.aligned;|>>
        {WGMMA}  // here
        {COMMIT} {FINISH}"""),
    "accumulator read before its wait": (AsyncError, "uses the accumulator", f"""
        {START} {WGMMA} {COMMIT} wgmma.wait_group.sync.aligned <<0|1>>;
        st.global.b32 [%y4], %r0;  // here"""),
    "copy of an accumulator read before its wait": (AsyncError, "uses the accumulator", f"""
        {START} {WGMMA} {COMMIT} mov.b32 %r8, %r0; <<{FINISH}|>>
        add.f32 %r8, %r8, %r8;  // here"""),
    "A of wgmma overwritten": (AsyncError, "overwrites the A operand", f"""
        {START} {WGMMA} {COMMIT} <<{FINISH}|>>
        mov.b32 %r4, 0;  // here"""),
    "B of wgmma overwritten": (AsyncError, "a wgmma of warpgroup 0 reads", f"""
        {START} {WGMMA} {COMMIT} <<{FINISH}|>> bar.sync 0;
        st.shared.b32 [%s4], %t;  // here"""),

    "mbarrier with no init": (UndefinedError, "no mbarrier.init", f"""
        {MBARRIER}
        @%first mbarrier.arrive.shared.b64 _, [%s + <<2048|2056>>];  // here"""),
    "lane outside its member mask": (UndefinedError, "member mask", """
        vote.sync.ballot.b32 %r1, %first, <<-1|1>>;  // here"""),
    "trap": (DeviceAssertionError, "thread 77: traps", """
        setp.eq.u32 %p1, %t, <<777|77>>;
        @%p1 trap;  // here"""),
}  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BUGS)
def test_planted_bug_is_caught_in_any_order_of_warps(name, seed):
    error, message, body = BUGS[name]
    run(correct(body), threads=128, seed=seed)
    with pytest.raises(error, match=message) as caught:
        run(planted(body), threads=128, seed=seed)
    assert re.match(r"snippet: block \(0, 0, 0\), threads? \d+", str(caught.value))
    assert f"at PTX line {line_of('// here', planted(body))}:" in str(caught.value)


@pytest.mark.parametrize(
    "access",
    [
        "st.global.b8 [%d1], 7;",
        "@%p1 st.global.b8 [%d1], 7; @!%p1 ld.global.u8 %r1, [%d1];",
        "and.b64 %d1, %d1, -4; @%p1 st.global.b32 [%d1], 7; @!%p1 red.global.add.u32 [%d1], 1;",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_two_blocks_may_share_a_sector_but_not_a_byte(access, seed):
    step = 4 if "red" in access else 1
    body = f"mad.wide.u32 %d1, %block, <<{step}|0>>, %y; setp.eq.u32 %p1, %block, 0; {access}"
    run(correct(body), threads=1, blocks=2, seed=seed)
    with pytest.raises(RaceError, match="another block of this launch"):
        run(planted(body), threads=1, blocks=2, seed=seed)


@pytest.mark.parametrize(
    "ticket",
    [
        "atom.<<acq_rel|relaxed>>.gpu.global.add.u32 %r1, [%x], 1;",
        "atom.global.add.u32 %r1, [%x], 1; fence.acq_rel.<<gpu|cta>>;",
    ],
)
def test_a_relaxed_ticket_hands_no_data_over(ticket):
    body = f"""{ticket} setp.eq.u32 %p1, %r1, 0;
        @%p1 st.global.b32 [%y], 7; @!%p1 ld.global.b32 %r2, [%y];"""
    run(correct(body), x=torch.zeros(1), threads=1, blocks=2)
    with pytest.raises(RaceError, match="another block of this launch"):
        run(planted(body), x=torch.zeros(1), threads=1, blocks=2)


def test_fresh_shared_memory_holds_nan_in_every_block():
    body = """
        ld.shared.b32 %r1, [%s]; st.shared.b32 [%s], 0;
        mad.wide.u32 %d1, %block, 4, %y; st.global.b32 [%d1], %r1;"""
    y, _ = run(body, y=torch.zeros(3), threads=1, blocks=3)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        assert y.view(dtype).isnan().all()


@pytest.mark.parametrize(("threads", "blocks"), [(256, 1), (32, 8)])
def test_the_seed_alone_decides_the_order_of_warps_and_blocks(threads, blocks):
    body = """
        mad.lo.u32 %r2, %block, 32, %t; atom.global.add.u32 %r1, [%x], 1;
        mad.wide.u32 %d1, %r1, 4, %y; st.global.b32 [%d1], %r2;"""
    first, again, other = (
        run(body, threads=threads, blocks=blocks, seed=seed)[0][:256].tolist() for seed in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(first) == list(range(256))
