"""Single instructions against models of them, and control flow against plain Python."""

import itertools
import math
import random

import pytest
import torch

from tests.emulator.scalar_models import FLOATS, MODELS, width
from tests.emulator.snippets import run

THREADS = 256
INTEGERS = {16: torch.int16, 32: torch.int32, 64: torch.int64}


def samples(name, generator):
    """Values of a type, one for each thread. Most are at an edge of some kind."""
    if name in FLOATS:
        facts = torch.finfo(FLOATS[name])
        edges = [0, 0.5, 1, 1.5, 2.5, facts.max, facts.tiny, facts.tiny / 4, math.inf, math.nan]
        edges += [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65_519, 65_520, 2**-25, 3 * 2**-25, 2**31]
        pool = edges + [generator.lognormvariate(0, 4) for _ in edges]
        values = [generator.choice(pool) * generator.choice((1.0, -1.0)) for _ in range(THREADS)]
        return torch.tensor(values, dtype=torch.float64).to(FLOATS[name]).tolist()
    n = width(name)
    pool = [0, 1, 3, 7, 15, 16, 31, 32, 33, 63, 64, 2 ** (n - 1) - 1, 2 ** (n - 1), -1, -2]
    pool += [generator.getrandbits(n) for _ in pool]
    return [wrapped(generator.choice(pool), name) for _ in range(THREADS)]


def wrapped(value, name):
    half = 2 ** (width(name) - 1) if name[0] == "s" else 0
    return (int(value) + half) % 2 ** width(name) - half


def as_words(values, name):
    """With junk above a narrow integer, which an instruction must ignore."""
    if name in FLOATS:
        return torch.tensor(values, dtype=FLOATS[name]).view(INTEGERS[width(name)]).long()
    junk = 0 if name == "pred" else 0x5A5A5A5A5A5A5A << width(name)
    return torch.tensor([wrapped(value % 2 ** width(name) | junk, "s64") for value in values])


def execute(model, inputs):
    def register(name, i):
        return {1: "%p", 8: "%h", 16: "%h", 32: "%r", 64: "%d"}[width(name)] + str(i)

    body = "mad.wide.u32 %x, %t, 8, %x; mad.wide.u32 %y, %t, 8, %y;"
    for i, name in enumerate(model.inputs):
        place = f"[%x + {8 * THREADS * i}]"
        if name == "pred":
            body += f"ld.global.b32 %r9, {place}; setp.ne.b32 %p{i}, %r9, 0;"
        else:
            body += f"ld.global.b{max(width(name), 16)} {register(name, i)}, {place};"
    sources = ", ".join(register(name, i) for i, name in enumerate(model.inputs))
    body += f"{model.opcode} {register(model.result, 7)}, {sources}{model.suffix};"
    if model.result == "pred":
        body += "@%p7 st.global.b8 [%y], 1;"
    else:
        body += f"st.global.b{width(model.result)} [%y], {register(model.result, 7)};"
    x = torch.stack(list(map(as_words, inputs, model.inputs)))
    return run(body, x, torch.zeros(THREADS, dtype=torch.int64), threads=THREADS)[0]


@pytest.mark.parametrize("family", sorted({model.opcode.split(".")[0] for model in MODELS}))
def test_scalar_instructions_match_their_models(family):
    for model in (model for model in MODELS if model.opcode.startswith(f"{family}.")):
        check(model)


def check(model):
    def flush(x):
        return math.copysign(0, x) if ".ftz" in model.opcode and abs(x) < 2**-126 else x

    generator = random.Random(model.opcode)
    inputs = [samples(name, generator) for name in model.inputs]
    words = execute(model, inputs)
    cases = list(zip(*inputs, strict=True))
    wanted = [model.function(*map(flush, case)) for case in cases]
    if model.result in FLOATS:
        dtype = FLOATS[model.result]
        got = words.to(INTEGERS[width(model.result)]).view(dtype).tolist()
        wanted = [
            x and flush(torch.tensor(x, dtype=torch.float64).to(dtype).item()) for x in wanted
        ]
    else:
        got = [wrapped(word, model.result) for word in words.tolist()]
        wanted = [x and wrapped(x, model.result) for x in wanted]
    for case, a, b in zip(cases, got, wanted, strict=True):
        if b is None:  # PTX leaves it open
            continue
        is_close = ".approx" in model.opcode and math.isclose(a, b, rel_tol=2**-22)
        is_same = repr(a) == repr(b) if model.result in FLOATS else a == b  # as NaN and -0 need
        assert is_same or is_close, f"{model.opcode} of {case} gave {a}, not {b}"


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_half_converts_both_ways_and_every_tie_goes_to_even(name):
    halves = torch.arange(-(2**15), 2**15).short().view(FLOATS[name])
    thread = "mad.lo.u32 %r0, %block, 256, %t;"
    widen = f"""{thread} mad.wide.u32 %x, %r0, 2, %x; mad.wide.u32 %y, %r0, 4, %y;
        ld.global.b16 %h0, [%x]; cvt.f32.{name} %r1, %h0; st.global.b32 [%y], %r1;"""
    wide, _ = run(widen, halves, torch.empty(2**16), threads=256, blocks=256)
    torch.testing.assert_close(wide, halves.float(), rtol=0, atol=0, equal_nan=True)

    pairs = torch.stack([wide, wide / 2 + wide.roll(1) / 2], dim=1)
    narrow = f"""{thread} mad.wide.u32 %x, %r0, 8, %x; mad.wide.u32 %y, %r0, 4, %y;
        ld.global.v2.f32 {{%r1, %r2}}, [%x]; cvt.rn.{name}x2.f32 %r1, %r2, %r1;
        st.global.b32 [%y], %r1;"""
    y, _ = run(narrow, pairs, halves.new_empty(2**16, 2), threads=256, blocks=256)
    torch.testing.assert_close(y, pairs.to(y.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("space", ["shared", "local"])
@pytest.mark.parametrize("is_generic", [False, True])
@pytest.mark.parametrize(
    ("bits", "count"), [p for p in itertools.product((8, 16, 32, 64), (1, 2, 4)) if p != (64, 4)]
)
def test_vectors_keep_their_order_through_every_space(space, is_generic, bits, count):
    names = [f"{'%d' if bits == 64 else '%r'}{i}" for i in range(count)]
    form, size = f"{f'.v{count}' * (count > 1)}.b{bits}", bits * count // 8
    forwards, backwards = (f"{{{', '.join(each)}}}" for each in (names, names[::-1]))
    middle = "" if is_generic else f".{space}"
    body = f"""
        .local .align 16 .b8 stack[16];
        {"cvt.u64.u32 %d7, %s16" if space == "shared" else "mov.u64 %d7, stack"};
        {f"cvta.{space}.u64 %d7, %d7;" * is_generic}
        ld.global{form} {forwards}, [%x16]; st{middle}{form} [%d7], {backwards};
        ld{middle}{form} {forwards}, [%d7]; st.global{form} [%y16], {forwards};"""
    x = torch.arange(64 * 16).mul(7).byte().view(64, 16)
    y, _ = run(body, x, torch.zeros_like(x))
    assert torch.equal(y[:, :size], x[:, :size].view(64, count, -1).flip(1).flatten(1))
    assert not y[:, size:].any()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ld.global.s8 %r1, [%x + 1020];", lambda t: -1),
        ("ld.global.u8 %r1, [%x + 1020];", lambda t: 255),
        ("cvt.u16.u32 %h1, %t; mov.b16 %h2, 3; mov.b32 %r1, {%h1, %h2};", lambda t: t + (3 << 16)),
        ("mul.wide.u32 %d1, %t, 0x80000000; mov.b64 {_, %r1}, %d1;", lambda t: t // 2),
        ("shfl.sync.up.b32 %r1, %t, 3, 0x1800, -1;", lambda t: t - 3 * (t % 8 >= 3)),
        ("shfl.sync.down.b32 %r1, %t, 3, 0x181f, -1;", lambda t: t + 3 * (t % 8 < 5)),
        ("shfl.sync.idx.b32 %r1, %t, 6, 0x1c1f, -1;", lambda t: t // 4 * 4 + 2),
        (
            "shfl.sync.down.b32 %r2|%p1, %t, 3, 31, -1; selp.u32 %r1, 1, 0, %p1;",
            lambda t: t % 32 < 29,
        ),
        ("vote.sync.ballot.b32 %r1, !%first, -1;", lambda t: -2 if t < 32 else -1),
        ("vote.sync.any.pred %p1, %first, -1; selp.u32 %r1, 1, 0, %p1;", lambda t: t < 32),
        ("vote.sync.all.pred %p1, !%first, -1; selp.u32 %r1, 1, 0, %p1;", lambda t: t >= 32),
        ("elect.sync _|%p1, -1; selp.u32 %r1, 1, 0, %p1;", lambda t: t % 32 == 0),
        ("bar.red.popc.u32 %r1, 0, !%first;", lambda t: 63),
        (
            """setp.lt.u32 %p1, %t, 32; mov.u32 %r1, 0;
            @%p1 st.shared.b32 [%s4], %t; @%p1 bar.arrive 3, 64;
            @!%p1 bar.sync 3, 64; @!%p1 ld.shared.b32 %r1, [%s4 + -128];""",
            lambda t: max(t - 32, 0),
        ),
        (
            "atom.global.inc.u32 %r2, [%x4], 9; ld.global.b32 %r1, [%x4];",
            lambda t: t + 1 if t < 9 else 0,
        ),
        (
            """cvt.rn.f32.u32 %r2, %t; red.global.add.f32 [%x], %r2; bar.sync 0;
            ld.global.f32 %r2, [%x]; cvt.rzi.s32.f32 %r1, %r2;""",
            lambda t: sum(range(64)),
        ),
        (
            "atom.global.cas.b32 %r2, [%x4], 5, 99; ld.global.b32 %r1, [%x4];",
            lambda t: 99 if t == 5 else t,
        ),
        (
            """cp.async.ca.shared.global [%s16], [%x16], 8, 4; cp.async.wait_all;
            ld.shared.v2.b32 {%r1, %r2}, [%s16]; add.u32 %r1, %r1, %r2;""",
            lambda t: 4 * t,
        ),
        (  # Lanes leave the loop one by one, by a block that lies after the shuffle.
            """mov.u32 %r2, 0; mov.u32 %r3, 0; bra loop;
            done: shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1; bra end;
            loop: setp.ge.u32 %p1, %r3, %t; @%p1 bra done;
            add.u32 %r3, %r3, 1; add.u32 %r2, %r2, %r3; bra loop; end:""",
            lambda t: sum(range((t ^ 1) + 1)),
        ),
        (  # Threads that have exited hold up no barrier.
            "setp.ge.u32 %p1, %t, 20; @%p1 exit; bar.sync 0; mov.u32 %r1, %t;",
            lambda t: t if t < 20 else -1,
        ),
        (  # A look at an mbarrier that is not ready must come back.
            """@%first mbarrier.init.shared.b64 [%s], 1; bar.sync 0;
            mbarrier.test_wait.parity.shared.b64 %p1, [%s], 0; selp.u32 %r1, 1, 0, %p1;""",
            lambda t: 0,
        ),
    ],
)
def test_each_thread_gets_its_value(body, expected):
    y, _ = run(f"{body} st.global.b32 [%y4], %r1;")
    assert y[:64].tolist() == [expected(t) for t in range(64)]
