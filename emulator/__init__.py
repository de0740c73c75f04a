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
from emulator.session import compile_only, gpu, simulated_gpu
from emulator.simulation import SimulatedLaunch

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
    "SimulatedLaunch",
    "UndefinedError",
    "compile_only",
    "gpu",
    "link",
    "simulated_gpu",
]
