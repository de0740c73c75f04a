"""What the emulator raises. One class for each kind of check."""

from __future__ import annotations


class EmulationError(RuntimeError):
    """The kernel, or its launch, did something that a GPU does not promise to survive."""


class NotEmulatedError(EmulationError):
    """Valid PTX, perhaps, but outside the subset that is emulated."""


class LaunchError(EmulationError):
    """A launch or a tensor map that the driver would refuse."""


class AccessError(EmulationError):
    """An access outside every allocation, or a misaligned one."""


class RaceError(EmulationError):
    """Two accesses to the same bytes, one of them a write, that nothing orders."""


class DeadlockError(EmulationError):
    """A block that cannot finish."""


class AsyncError(EmulationError):
    """A missing wait or fence around an asynchronous operation."""


class UndefinedError(EmulationError):
    """Operands for which PTX does not define the instruction."""


class DeviceAssertionError(EmulationError):
    """The kernel's own assertion failed, or it trapped."""


# In the order of `Check` in native/fault.h.
BY_CHECK = (
    NotEmulatedError,
    AccessError,
    RaceError,
    DeadlockError,
    AsyncError,
    UndefinedError,
    DeviceAssertionError,
)
