"""Runs compiled PTX on a CPU, more strictly than a GPU would. See docs/emulator.md."""

from emulator.device import Device, Launch
from emulator.errors import (
    AccessError,
    AsyncError,
    DeadlockError,
    DeviceAssertionError,
    EmulationError,
    LaunchError,
    RaceError,
    UndefinedError,
    UnsupportedError,
)
from emulator.runtime import link
from emulator.session import gpu

__all__ = [
    "AccessError",
    "AsyncError",
    "DeadlockError",
    "Device",
    "DeviceAssertionError",
    "EmulationError",
    "Launch",
    "LaunchError",
    "RaceError",
    "UndefinedError",
    "UnsupportedError",
    "gpu",
    "link",
]
