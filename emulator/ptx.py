"""Parses PTX text into kernels. It knows the syntax, and nothing of what an instruction does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from emulator.errors import NotEmulatedError

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_MODULE_VARIABLE = re.compile(
    r"^[ \t]*((?:\.(?:extern|visible|weak)\s+)?\.(?:global|const|shared)\s[^;]*);", re.MULTILINE
)
_VARIABLE = re.compile(
    r"(?:\.(?:extern|visible|weak)\s+)?\.(?P<space>\w+)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.[a-z]+(?P<bits>\d+)\s+(?:\.ptr\s*(?:\.\w+\s*)?\.align\s+\d+\s+)?(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^}]*)\}?)?"
)
_STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<loc>\d+\s+\d+)[^\n]*|(?P<label>[\w$]+)\s*:(?!:)"
    r"|(?P<text>[^;]+);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_TERM = re.compile(r"!?-?[%\w$.]+")
_ADDRESS = re.compile(r"([^+]*?)(?:\+\s*(-?\w+))?\s*")


class Variable(NamedTuple):
    space: str  # "param", "shared", "local", "global" or "const"
    name: str
    alignment: int
    size: int  # 0 for the shared array whose size the launch gives
    initial: bytes


class Operand(NamedTuple):
    """`a`, `a|b`, `{a, b}`, `[a + offset]` or `[a, {b, c}]`. Names carry their scope: `p@2`."""

    terms: tuple[str, ...]
    offset: int = 0
    is_address: bool = False


class Statement(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    line: int
    origin: str  # "forward.py:61", if the compiler left a note


@dataclass
class Body:
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the statement that each precedes
    registers: dict[str, int] = field(default_factory=dict)  # bits
    variables: list[Variable] = field(default_factory=list)


class PtxModule:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), text)
        target = re.search(r"\.target\s+(sm_\w+)", self.text)
        if target is None:
            raise NotEmulatedError("the text has no .target directive, so it is not PTX")
        self.target = target[1]
        files = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', self.text)
        self.files = {number: PurePath(path).name for number, path in files}
        self.entries = {match[1]: PtxEntry(self, match) for match in _ENTRY.finditer(self.text)}

    @cached_property
    def variables(self) -> list[Variable]:
        return [_variable(text) for text in _MODULE_VARIABLE.findall(self.text)]

    def line(self, number: int) -> str:
        return " ".join(self.text.split("\n", number)[number - 1].split())


class PtxEntry:
    """One kernel. Its body is parsed on first use, because a module can hold dozens."""

    def __init__(self, module: PtxModule, header: re.Match[str]) -> None:
        self.module, self.name, self._start = module, header[1], header.end()
        self.parameters = [_variable(text) for text in (header[2] or "").split(",") if text.strip()]
        self.directives = {  # "reqntid": (128,)
            name: tuple(map(int, re.findall(r"\d+", values)))
            for name, values in re.findall(r"\.(\w+)([\d,\s]*)", header[3])
        }

    @cached_property
    def body(self) -> Body:
        body = Body()
        scopes: list[dict[str, str]] = []  # of nested blocks: each name, made unique
        pending: list[tuple[str, int, str, tuple[dict[str, str], ...]]] = []
        origin = ""

        def declare(name: str) -> str:
            if not scopes:
                return name
            return scopes[-1].setdefault(name, f"{name}@{len(body.registers) + len(body.labels)}")

        for kind, text, line in self._tokens():
            if kind == "brace" and text == "{":
                scopes.append({})
            elif kind == "brace":
                if not scopes:
                    break
                scopes.pop()
            elif kind == "loc":
                file, row = text.split()
                origin = f"{self.module.files[file]}:{row}" if file in self.module.files else ""
            elif kind == "label":
                body.labels[declare(text)] = len(pending)
            elif text.startswith((".reg", ".param")):  # an argument of a call is as a register
                for name, bits in _registers(text):
                    body.registers[declare(name)] = bits
            elif text.startswith((".shared", ".local")):
                body.variables.append(_variable(text))
            elif not text.startswith(".pragma"):
                pending.append((text, line, origin, tuple(scopes)))
        body.statements = [_statement(*arguments) for arguments in pending]
        return body

    def _tokens(self) -> Iterator[tuple[str, str, int]]:
        text, position = self.module.text, self._start
        line, counted = 1, 0
        while match := _STATEMENT.match(text, position):
            kind = str(match.lastgroup)
            line += text.count("\n", counted, match.start(kind))
            counted, position = match.start(kind), match.end()
            yield kind, match[kind], line
        raise NotEmulatedError(f"{self.name}: cannot parse the PTX after line {line}")


def number(text: str) -> int:
    """An integer literal, or the bits of a floating-point one."""
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)


def _statement(text: str, line: int, origin: str, scopes: tuple[dict[str, str], ...]) -> Statement:
    match = _INSTRUCTION.fullmatch(text)
    if match is None:
        raise NotEmulatedError(f"cannot parse PTX line {line}: {text}")
    names = {name: unique for scope in scopes for name, unique in scope.items()}
    names |= {f"!{name}": f"!{unique}" for name, unique in names.items()}
    operands = []
    for operand in _OPERAND.findall(match[3]):
        address = _ADDRESS.fullmatch(operand.strip("[]")) if "+" in operand else None
        terms = _TERM.findall(address[1] if address else operand)
        offset = number(address[2]) if address else 0
        operands.append(Operand(tuple(map(names.get, terms, terms)), offset, operand[0] == "["))
    return Statement(match[2], tuple(operands), names.get(match[1], match[1]), line, origin)


def _registers(text: str) -> Iterator[tuple[str, int]]:
    kind, names = re.findall(r"\.(pred|[a-z]+\d+(?:x2)?)\s+([^.]*)$", text)[0]
    bits = 1 if kind == "pred" else 64 if kind.endswith("64") else 32
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>|\[\d+\])?", names):
        for suffix in range(int(count)) if count else ("",):
            yield f"{name}{suffix}", bits


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    if match is None:
        raise NotEmulatedError(f"cannot parse the declaration {text.strip()!r}")
    width = int(match["bits"]) // 8
    count = 1 if match["count"] is None else int(match["count"] or 0)
    values = [number(value.strip()) for value in (match["values"] or "").split(",") if value]
    initial = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
    alignment = int(match["align"] or width)
    return Variable(match["space"], match["name"], alignment, width * count, initial)
