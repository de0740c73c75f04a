"""The GPUs that can be emulated, and the limits that a launch must respect on each."""

from __future__ import annotations

from typing import NamedTuple

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65_535, 65_535)
REGISTER_FILE = 65_536  # 32-bit registers that one block can hold
DEFAULT_SHARED_MEMORY = 49_152  # what a kernel gets unless it opts in to more


class Target(NamedTuple):
    arch: str
    model: str
    multiprocessors: int
    shared_memory: int  # the most bytes that one block can opt in to

    @property
    def capability(self) -> int:
        return int(self.arch[3:])

    def runs(self, ptx_target: str) -> bool:
        """PTX runs on its own GPU and on later ones, unless a suffix ties it to the one."""
        number = ptx_target.removeprefix("sm_")
        return int(number) <= self.capability if number.isdigit() else ptx_target[:-1] == self.arch


TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", "A100", 108, 166_912),
        Target("sm_89", "L4", 58, 101_376),
        Target("sm_90", "H100", 132, 232_448),
    )
}
