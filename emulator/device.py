"""An emulated GPU: it checks launches as the driver would, runs them, and keeps their counts."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Generic, TypeVar

from emulator import library, ptx, targets
from emulator.errors import BY_CHECK, EmulationError, LaunchError
from emulator.program import HostBuffer, Program

Shape = tuple[int, int, int]
Allocation = tuple[int, int]  # an address and a size
Record = TypeVar("Record")

# By bit, as `Counters::note` in native/machine.h sets them.
_LAYOUTS = [
    f"{use}, {span} swizzle"
    for use in ("K-major A", "M-major A", "K-major B", "N-major B", "TMA load", "TMA store")
    for span in ("no", "32-byte", "64-byte", "128-byte")
]


@dataclass(frozen=True)
class LaunchRecord:
    name: str
    grid: Shape
    block: Shape
    instructions: int  # each counted once for a warp
    tensor_flops: int
    bytes_requested: int  # from global memory, summed over threads
    bytes_touched: int  # in distinct 32-byte sectors read, plus distinct sectors written
    bank_conflicts: int  # passes through shared memory beyond the fewest possible
    layouts: frozenset[str] = field(repr=False)  # as "K-major B, 128-byte swizzle"
    program: Program = field(repr=False, compare=False)
    issued: tuple[int, ...] = field(repr=False)  # `instructions`, for each statement
    _reached: bytes = field(repr=False)

    @property
    def executed(self) -> list[ptx.Statement]:
        """The statements that at least one thread executed."""
        return list(compress(self.program.entry.body.statements, self._reached))


@dataclass
class StandInGpu(ABC, Generic[Record]):
    """Checks each launch as the driver would, and keeps a record of it."""

    target: targets.GpuModel
    seed: int
    instruction_limit: int
    launches: list[Record] = field(default_factory=list)

    def launch(
        self,
        program: Program,
        grid: Shape,
        block: Shape,
        shared_bytes: int,
        arguments: Sequence[bytes],
        allocations: Iterable[Allocation],
        *,
        copies_need_fence: bool = True,
        allows_equal_stores: bool = False,
    ) -> Record:
        """Runs `program` to its end. It may address `allocations` and its module's variables.

        The last two arguments relax one check each, for code that others wrote.
        """
        shared_bytes += program.static_shared_bytes
        if problem := self._refusal(program, grid, block, shared_bytes, arguments):
            raise LaunchError(f"{program.name}: {problem}")
        spans = _merged([*allocations, *((b.address, b.size) for b in program.globals.values())])
        parameters = HostBuffer(program.parameter_bytes)
        for offset, argument in zip(program.parameter_offsets.values(), arguments, strict=True):
            parameters.write(offset, argument)
        statements = len(program.entry.body.statements) + 1  # and the exit that ends them
        launch = library.NativeLaunch(
            grid,
            block,
            shared_bytes,
            program.local_bytes,
            _allotted(program.registers) or _most_registers(math.prod(block)),
            len(spans),
            (library.NativeSpan * len(spans))(*(library.NativeSpan(*span) for span in spans)),
            (parameters.address, parameters.size),
            hash((self.seed, len(self.launches))),
            self.instruction_limit,
            copies_need_fence,
            allows_equal_stores,
            (ctypes.c_bool * statements)(),
            (ctypes.c_uint64 * statements)(),
        )
        self.launches.append(self._run(program, launch))
        return self.launches[-1]

    @abstractmethod
    def _run(self, program: Program, launch: library.NativeLaunch) -> Record: ...

    def _refusal(
        self, program: Program, grid: Shape, block: Shape, shared: int, arguments: Sequence[bytes]
    ) -> str | None:
        entry, threads, arch = program.entry, math.prod(block), self.target.arch
        if not self.target.runs(entry.module.target):
            return f"its PTX has .target {entry.module.target}, which does not run on {arch}"
        for name, shape, most in (
            ("grid", grid, targets.MAX_GRID),
            ("block", block, targets.MAX_BLOCK),
        ):
            if not all(1 <= size <= limit for size, limit in zip(shape, most, strict=True)):
                return f"the {name} is {shape}, and each size must be from 1 up to {most}"
        most_threads = min(targets.MAX_THREADS, math.prod(entry.directives.get("maxntid", block)))
        if threads > most_threads:
            return f"the block has {threads} threads, and the limit is {most_threads}"
        if (required := (*entry.directives.get("reqntid", block), 1, 1)[:3]) != block:
            return f"the block is {block}, and the kernel requires {required}"
        if math.prod(entry.directives.get("reqnctapercluster", ())) > 1:
            return "clusters of blocks are not emulated"
        if program.registers > _most_registers(threads):
            return (
                f"it needs {program.registers} registers for each thread, "
                f"and {threads} threads can have {_most_registers(threads)}"
            )
        if shared > self.target.shared_memory:
            return (
                f"it needs {shared} bytes of shared memory, "
                f"and a block on {arch} can have {self.target.shared_memory}"
            )
        sizes, wanted = [len(a) for a in arguments], [p.size for p in entry.parameters]
        if sizes != wanted:
            return f"its parameters have {wanted} bytes, and the arguments have {sizes}"
        return None


class EmulatedGpu(StandInGpu[LaunchRecord]):
    def _run(self, program: Program, launch: library.NativeLaunch) -> LaunchRecord:
        counters = library.NativeCounters()
        execute(library.load().launch_kernel, program, launch, counters)
        instructions, flops, requested, touched, conflicts, met = counters
        counts = instructions, flops, requested, touched, conflicts
        layouts = frozenset(name for bit, name in enumerate(_LAYOUTS) if met >> bit & 1)
        shapes = tuple(launch.grid), tuple(launch.block)
        statements = len(program.entry.body.statements)
        issued, reached = tuple(launch.issued[:statements]), bytes(launch.reached[:statements])
        return LaunchRecord(program.name, *shapes, *counts, layouts, program, issued, reached)


def execute(function: Callable[..., bool], program: Program, *arguments: object) -> None:
    """Calls a function of the executor on `program`, and raises what it reports."""
    report = library.NativeReport()
    if not function(program.handle, *arguments, report):
        raise _error(program, report)


def _allotted(registers: int) -> int:
    return -(-registers // 8) * 8


def _most_registers(threads: int) -> int:
    """Warps are dealt to four register files, and each thread gets a multiple of eight."""
    return min(256, targets.REGISTER_FILE // (-(-threads // 128) * 128) // 8 * 8)


def _merged(spans: Iterable[Allocation]) -> list[Allocation]:
    """Sorted, with those that overlap made one. Those that only touch stay apart."""
    merged: list[Allocation] = []
    for start, size in sorted(span for span in spans if span[1]):
        if merged and start < sum(merged[-1]):
            first, length = merged.pop()
            start, size = first, max(length, start + size - first)
        merged.append((start, size))
    return merged


def _error(program: Program, report: library.NativeReport) -> EmulationError:
    message = report.message.decode(errors="replace")
    if report.line:
        message = f"{report.place.decode()}: {message}\n  at {program.quote(report.line)}"
    error: EmulationError = BY_CHECK[report.check](f"{program.name}: {message}")
    return error
