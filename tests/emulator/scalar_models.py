"""What each scalar instruction computes, in Python's integers and torch's floats."""

import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import torch

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
SIGNED, UNSIGNED, BITS = ([f"{kind}{bits}" for bits in (16, 32, 64)] for kind in "sub")


class Model(NamedTuple):
    """`function` takes and returns numbers. The test rounds or wraps its result to `result`."""

    opcode: str
    result: str
    inputs: tuple[str, ...]
    function: Callable
    suffix: str = ""  # further operands


def width(name):
    return 1 if name == "pred" else int(name.lstrip("subf"))


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _integers(t):
    n = width(t)
    for name, function in {
        "add": operator.add,
        "sub": operator.sub,
        "min": min,
        "max": max,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> n,
        "div": lambda a, b: _quotient(a, b) if b else None,
        "rem": lambda a, b: a - b * _quotient(a, b) if b else None,
    }.items():
        yield Model(f"{name}.{t}", t, (t, t), function)
    yield Model(f"mad.lo.{t}", t, (t, t, t), lambda a, b, c: a * b + c)
    yield Model(f"mad.hi.{t}", t, (t, t, t), lambda a, b, c: (a * b >> n) + c)
    yield Model(f"shr.{t}", t, (t, "u32"), lambda a, b: a >> min(b, n))
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        yield Model(f"setp.{name}.{t}", "pred", (t, t), getattr(operator, name))
    if n < 64:
        wide = f"{t[0]}{2 * n}"
        yield Model(f"mul.wide.{t}", wide, (t, t), operator.mul)
        yield Model(f"mad.wide.{t}", wide, (t, t, wide), lambda a, b, c: a * b + c)
    if t in SIGNED:
        yield Model(f"neg.{t}", t, (t,), operator.neg)
        yield Model(f"abs.{t}", t, (t,), abs)
    if t == "s32":
        yield Model("min.relu.s32", t, (t, t), lambda a, b: max(min(a, b), 0))
        yield Model("max.relu.s32", t, (t, t), lambda a, b: max(a, b, 0))
    if n > 16:
        yield Model(f"bfe.{t}", t, (t, "u32", "u32"), lambda a, b, c: _field(a, b, c, t in SIGNED))
        yield Model(f"bfind.{t}", "u32", (t,), lambda a: max(a, ~a).bit_length() - 1)
    for source in *SIGNED, *UNSIGNED, "s8", "u8":
        yield Model(f"cvt.{t}.{source}", t, (source,), int)
    low, high = (-(2 ** (n - 1)), 2 ** (n - 1) - 1) if t in SIGNED else (0, 2**n - 1)
    for mode, rounded in ("rzi", math.trunc), ("rni", round), ("rmi", math.floor):
        yield Model(
            f"cvt.{mode}.{t}.f32",
            t,
            ("f32",),
            lambda a, f=rounded: None if a != a else f(max(low, min(high, a))),
        )
    yield Model(f"cvt.rn.f32.{t}", "f32", (t,), float)


def _field(a, start, length, is_signed):
    start, length = start % 256, length % 256
    field = (a >> start) % 2**length
    return field - 2**length if is_signed and length and field >> (length - 1) else field


def _bits(t):
    n = width(t)
    for name in "and", "or", "xor":
        yield Model(f"{name}.{t}", t, (t, t), getattr(operator, f"__{name}__"))
    yield Model(f"not.{t}", t, (t,), operator.invert)
    if t == "pred":
        return
    yield Model(f"shl.{t}", t, (t, "u32"), lambda a, b: a << min(b, n))
    for name in "eq", "ne":
        yield Model(f"setp.{name}.{t}", "pred", (t, t), getattr(operator, name))
    if n > 16:
        yield Model(f"popc.{t}", "u32", (t,), int.bit_count)
        yield Model(f"clz.{t}", "u32", (t,), lambda a: n - a.bit_length())
        yield Model(f"brev.{t}", t, (t,), lambda a: int(f"{a:0{n}b}"[::-1], 2))
        yield Model(f"bfi.{t}", t, (t, t, "u32", "u32"), _inserted)


def _inserted(field, base, start, length):
    mask = (2 ** (length % 256) - 1) << start % 256
    return base & ~mask | field << start % 256 & mask


def _permuted(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> 4 * i & 15 for i in range(4)]
    chosen = [source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles]
    return int.from_bytes(bytes(chosen), "little")


def _words():
    three = "b32", ("b32",) * 3
    yield Model(
        "add.s16x2", "b32", ("b32",) * 2, lambda a, b: a + b - (a % 2**16 + b % 2**16 & 2**16)
    )
    yield Model("prmt.b32", *three, _permuted)
    yield Model("lop3.b32", *three, lambda a, b, c: a & b | ~a & c, ", 0xca")
    yield Model("bfind.shiftamt.u32", "u32", ("u32",), lambda a: 32 - a.bit_length() if a else -1)
    for mode, amount in ("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32)):
        yield Model(
            f"shf.l.{mode}.b32", *three, lambda a, b, n, f=amount: (b << 32 | a) << f(n) >> 32
        )
        yield Model(f"shf.r.{mode}.b32", *three, lambda a, b, n, f=amount: (b << 32 | a) >> f(n))


def _in_torch(function):
    return lambda *x: function(*(torch.tensor(a, dtype=torch.float64) for a in x)).item()


def _extreme(choose, keeps_nan):
    def function(a, b):
        numbers = [x for x in (a, b) if x == x]
        if not numbers or (keeps_nan and len(numbers) < 2):
            return math.nan
        return choose(numbers, key=lambda x: (x, math.copysign(1, x)))

    return function


def _compared(relation, if_unordered, a, b):
    return relation(a, b) if a == a and b == b else if_unordered


def _fused(facts, a, b, c):
    """Rounded once, which `a * b + c` in doubles is not."""
    rough = a * b + c
    if not rough or not math.isfinite(rough):
        return rough
    place = Fraction(max(2.0 ** (math.frexp(rough)[1] - 1), facts.tiny) * facts.eps)
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return math.copysign(round(exact / place) * place, rough)


def _floats(t):
    """With .ftz, the test flushes the inputs and the result."""
    two = {"add": torch.add, "sub": torch.sub, "mul": torch.mul}
    two |= {f"{name}.rn": function for name, function in two.items()}
    one = {"neg": torch.neg, "abs": torch.abs}
    if t == "f32":
        two |= dict.fromkeys(("div.rn", "div.full", "div.approx"), torch.div)
        one |= {"rcp.rn": torch.reciprocal, "rcp.approx": torch.reciprocal, "sqrt.rn": torch.sqrt}
        one |= {"rsqrt.approx": torch.rsqrt, "ex2.approx": torch.exp2, "lg2.approx": torch.log2}
        yield Model("tanh.approx.f32", t, (t,), math.tanh)
        yield Model("copysign.f32", t, (t, t), lambda a, b: math.copysign(b, a) if a == a else None)
    for end in (t, "ftz.f32") if t == "f32" else (t,):
        for name, function in (*one.items(), *two.items()):
            yield Model(f"{name}.{end}", t, (t,) * (1 if name in one else 2), _in_torch(function))
        for choose, keeps_nan in itertools.product((min, max), (False, True)):
            opcode = f"{choose.__name__}{'.NaN' * keeps_nan}.{end}"
            yield Model(opcode, t, (t, t), _extreme(choose, keeps_nan))
        for name in "eq", "ne", "lt", "le", "gt", "ge":
            for u in "", "u":
                relation = partial(_compared, getattr(operator, name), bool(u))
                yield Model(f"setp.{name}{u}.{end}", "pred", (t, t), relation)
        yield Model(f"setp.nan.{end}", "pred", (t, t), lambda a, b: a != a or b != b)
        yield Model(f"setp.num.{end}", "pred", (t, t), lambda a, b: a == a and b == b)
        if t != "f64":
            yield Model(f"fma.rn.{end}", t, (t, t, t), partial(_fused, torch.finfo(FLOATS[t])))


def _conversions():
    for narrow, wide in ("f16", "f32"), ("bf16", "f32"), ("f32", "f64"):
        yield Model(f"cvt.{wide}.{narrow}", wide, (narrow,), float)
        yield Model(f"cvt.rn.{narrow}.{wide}", narrow, (wide,), float)
    for mode, function in {
        "rni": torch.round,
        "rzi": torch.trunc,
        "rmi": torch.floor,
        "rpi": torch.ceil,
    }.items():
        yield Model(f"cvt.{mode}.f32.f32", "f32", ("f32",), _in_torch(function))
    for t in *SIGNED, *UNSIGNED, *BITS, "f32", "f64":
        yield Model(f"mov.{t}", t, (t,), lambda a: a)
        yield Model(f"selp.{t}", t, (t, t, "pred"), lambda a, b, c: a if c else b)
    yield Model("mov.pred", "pred", ("pred",), int)


MODELS = [
    *(model for t in (*SIGNED, *UNSIGNED) for model in _integers(t)),
    *(model for t in (*BITS, "pred") for model in _bits(t)),
    *(model for t in FLOATS for model in _floats(t)),
    *_words(),
    *_conversions(),
]
