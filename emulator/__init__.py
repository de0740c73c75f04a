"""Runs compiled PTX on a CPU, more strictly than a GPU would. See docs/emulator.md."""

from emulator.device import EmulatedGpu, LaunchRecord
from emulator.errors import (
    AccessError,
    AsyncError,
    DeadlockError,
    DeviceAssertionError,
    EmulationError,
    LaunchError,
    NotEmulatedError,
    RaceError,
    UndefinedError,
)
from emulator.runtime import link
from emulator.session import compile_only, gpu

__all__ = [
    "AccessError",
    "AsyncError",
    "DeadlockError",
    "DeviceAssertionError",
    "EmulatedGpu",
    "EmulationError",
    "LaunchError",
    "LaunchRecord",
    "NotEmulatedError",
    "RaceError",
    "UndefinedError",
    "compile_only",
    "gpu",
    "link",
]
