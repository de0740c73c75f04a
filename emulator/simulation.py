"""A GPU on which all the resident blocks run at once, at assumed costs. See docs/simulation.md."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from emulator import library, skeleton, targets
from emulator.device import StandInGpu, execute
from emulator.program import SHARED_START, Program

_MIB = 2**20
_INSTRUCTIONS_PER_CYCLE = 4  # one for each warp scheduler
_BYTES_PER_CYCLE = 64  # between an SM and L2
_SATURATING_WARPS = 8  # two for each warp scheduler


class _Hardware(NamedTuple):
    l2_bytes: int
    flops_per_cycle: int  # of one SM's tensor cores, on 16-bit inputs with fp32 sums
    resident_warps: int
    resident_blocks: int


_HARDWARE = {
    "sm_80": _Hardware(40 * _MIB, 2048, resident_warps=64, resident_blocks=32),
    "sm_89": _Hardware(48 * _MIB, 1024, resident_warps=48, resident_blocks=24),
    "sm_90": _Hardware(50 * _MIB, 4096, resident_warps=64, resident_blocks=32),
}


@dataclass(frozen=True)
class SimulatedLaunch:
    name: str
    cycles: float  # from the start of the first block to the end of the last
    busy_cycles: float  # of the mean SM
    jobs: int  # blocks, or the tickets that persistent blocks draw
    empty_jobs: int
    dram_bytes: int
    instructions: int  # these three are as in `LaunchRecord`
    tensor_flops: int
    bytes_requested: int

    @property
    def busy_share(self) -> float:
        return self.busy_cycles / self.cycles

    @property
    def empty_share(self) -> float:
        return self.empty_jobs / self.jobs


class SimulatedGpu(StandInGpu[SimulatedLaunch]):
    def _run(self, program: Program, launch: library.NativeLaunch) -> SimulatedLaunch:
        hardware = _HARDWARE[self.target.arch]
        machine = library.NativeMachine(
            self.target.multiprocessors,
            self._occupancy(launch, hardware),
            hardware.l2_bytes // 2,  # each of L2's two partitions keeps its own copy of a line
            _INSTRUCTIONS_PER_CYCLE,
            hardware.flops_per_cycle,
            _BYTES_PER_CYCLE,
            _SATURATING_WARPS,
        )
        schedule = library.NativeSchedule()
        execute(library.load().simulate_kernel, _skeleton(program), launch, machine, schedule)
        figures = {name: getattr(schedule, name) for name, *_ in schedule._fields_}
        return SimulatedLaunch(program.name, **figures)

    def _occupancy(self, launch: library.NativeLaunch, hardware: _Hardware) -> int:
        warps = -(-math.prod(launch.block) // 32)
        warps_by_registers = targets.REGISTER_FILE // (4 * 32 * launch.registers) * 4
        blocks: int = min(
            hardware.resident_blocks,
            min(hardware.resident_warps, warps_by_registers) // warps,
            (self.target.shared_memory + SHARED_START) // (launch.shared_bytes + SHARED_START),
        )
        return blocks


@cache
def _skeleton(program: Program) -> Program:
    return program.with_body(skeleton.of(program.entry.body))
