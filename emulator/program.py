"""Loads a parsed kernel into the executor: lays out its memory and gives every name a slot."""

from __future__ import annotations

import copy
import ctypes
import weakref
from collections.abc import Iterable, Iterator

from emulator import binaries, library, ptx
from emulator.errors import NotEmulatedError

SHARED_START = 1024  # kSharedStart in native/shared_memory.h

# In the order of `Special` in native/kernel.h.
_SPECIAL = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%lanemask_lt"),
)
_CONSTANTS = {
    "WARP_SZ": 32,
    "__assertfail": 0,  # the one function that can be called
    # Each block is a cluster of its own.
    **dict.fromkeys(("%cluster_ctarank", *(f"%cluster_ctaid.{axis}" for axis in "xyz")), 0),
}


class HostBuffer:
    """Host memory that a kernel can address."""

    def __init__(self, size: int, initial: bytes = b"") -> None:
        self._memory = ctypes.create_string_buffer(size + 128)
        self.address, self.size = _aligned(ctypes.addressof(self._memory), 128), size
        self.write(0, initial)

    def write(self, offset: int, data: bytes) -> None:
        ctypes.memmove(self.address + offset, data, len(data))


class Program:
    """A kernel that is ready to launch. `registers` is ptxas's count for a thread, if known."""

    def __init__(self, entry: ptx.PtxEntry, registers: int = 0) -> None:
        self.entry, self.name, self.registers = entry, binaries.demangled(entry.name), registers
        body = entry.body
        used = {term for s in body.statements for operand in s.operands for term in operand.terms}
        declared = {v.name: v for v in (*entry.module.variables, *body.variables)}
        variables = [variable for name, variable in declared.items() if name in used]

        self.parameter_offsets, self.parameter_bytes = _lay_out(entry.parameters)
        # The array that the launch sizes comes last, and all such arrays are the same one.
        shared = sorted((v for v in variables if v.space == "shared"), key=lambda v: not v.size)
        shared_offsets, self.static_shared_bytes = _lay_out(shared)
        local_offsets, self.local_bytes = _lay_out(v for v in variables if v.space == "local")
        self.globals = {
            v.name: HostBuffer(v.size, v.initial)
            for v in variables
            if v.space in ("global", "const")
        }
        self._symbols = {
            **self.parameter_offsets,
            **{name: SHARED_START + at for name, at in shared_offsets.items()},
            **{name: buffer.address for name, buffer in self.globals.items()},
            **local_offsets,
            **body.labels,
            **_CONSTANTS,
        }
        self._bits = {**dict.fromkeys(_SPECIAL, 32), "_": 64, **body.registers}
        self.handle = self._load()

    def with_body(self, body: ptx.Body) -> Program:
        """Other statements, on the same variables."""
        program = copy.copy(self)
        program.entry = copy.copy(self.entry)
        program.entry.body = body
        program._symbols = self._symbols | body.labels
        program.handle = program._load()
        return program

    def quote(self, line: int) -> str:
        origin = next((s.origin for s in self.entry.body.statements if s.line == line), "")
        return f"PTX line {line}{origin and f' ({origin})'}: {self.entry.module.line(line)[:200]}"

    def _load(self) -> int:
        self._slots: dict[str | int, int] = {name: i for i, name in enumerate(_SPECIAL)}
        self._slot_count = len(_SPECIAL)
        statements = self.entry.body.statements
        end = ptx.Statement("exit", (), None, statements[-1].line if statements else 1, "")
        encoded = [(s, b"".join(self._encode(s))) for s in map(self._lowered, (*statements, end))]
        executor = library.load()
        handle: int = executor.create_kernel(self._slot_count)
        weakref.finalize(self, executor.destroy_kernel, handle)
        refused: dict[str, int] = {}
        for statement, terms in encoded:
            opcode, count = statement.opcode.encode(), len(terms) // library.ENCODED_TERM.size
            if not executor.append_instruction(handle, opcode, terms, count, statement.line):
                refused.setdefault(statement.opcode, statement.line)
        if refused:
            lines = "".join(f"\n  {self.quote(line)}" for line in refused.values())
            raise NotEmulatedError(f"{self.name}: cannot emulate {', '.join(refused)}{lines}")
        return handle

    def _lowered(self, statement: ptx.Statement) -> ptx.Statement:
        """The arguments of a call are registers here, so a store to one is a move."""
        if statement.opcode.startswith("st.param"):
            return statement._replace(opcode=statement.opcode.replace("st.param", "mov"))
        return statement

    def _encode(self, statement: ptx.Statement) -> Iterator[bytes]:
        guard = ptx.Operand((statement.guard,) if statement.guard else ())
        for index, (terms, offset, is_address) in enumerate((guard, *statement.operands), -1):
            for term in terms:
                name = term.removeprefix("!")
                bits = self._bits.get(name, 0)
                value = 0 if bits else self._value(name, statement) % 2**64
                slot = self._slot(name if bits else value, 1 if bits in (1, 32) else 2)
                yield library.ENCODED_TERM.pack(
                    value, offset, slot, index, bits, name != term, is_address
                )

    def _slot(self, key: str | int, width: int) -> int:
        if key not in self._slots:
            self._slots[key] = self._slot_count
            self._slot_count += width
        return self._slots[key]

    def _value(self, name: str, statement: ptx.Statement) -> int:
        try:
            return self._symbols[name] if name in self._symbols else ptx.number(name)
        except ValueError:
            raise NotEmulatedError(
                f"{self.name}: cannot emulate {name}\n  {self.quote(statement.line)}"
            ) from None


def _lay_out(variables: Iterable[ptx.Variable]) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable.name] = _aligned(end, variable.alignment)
        end = offsets[variable.name] + variable.size
    return offsets, end


def _aligned(x: int, alignment: int) -> int:
    return -(-x // alignment) * alignment
