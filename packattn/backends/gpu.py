"""Everything that the backends ask about a GPU, behind one object that can be replaced."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

from packattn import torch_private


class Gpu(NamedTuple):
    name: str  # "NVIDIA A100-SXM4-80GB"
    arch: str  # "sm_80", "gfx942"
    multiprocessors: int
    shared_memory: int  # the most bytes that one block can opt in to

    @property
    def capability(self) -> int | None:
        """80 for sm_80; None for a GPU that is not NVIDIA's."""
        return _capability(self.arch)


@cache
def _capability(arch: str) -> int | None:
    return int(arch[3:]) if arch.startswith("sm_") else None


_STAY = nullcontext()


class GpuDriver:
    """Answers from torch's CUDA or ROCm runtime."""

    def __init__(self) -> None:
        self._known: dict[torch.device, Gpu | None] = {}

    def describe(self, device: torch.device) -> Gpu | None:
        """The GPU whose kernels can address tensors on `device`, if there is one."""
        try:
            return self._known[device]
        except KeyError:
            return self._known.setdefault(device, _query(device) if device.type == "cuda" else None)

    def stream(self, device: torch.device) -> int:
        """The raw handle of the current stream."""
        return torch_private.current_raw_stream(device.index)

    def select(self, device: torch.device) -> AbstractContextManager[object]:
        """Make `device` current, so that a launch goes where its tensors are."""
        index = device.index  # None for the CPU, and much cheaper to read than `type`
        if index is None or index == torch.cuda.current_device():
            return _STAY
        return torch.cuda.device(device)

    def is_capturing(self, device: torch.device) -> bool:
        """Whether work for `device` is being recorded into a CUDA graph."""
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _query(device: torch.device) -> Gpu:
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_memory = facts.gcnArchName.split(":")[0], facts.shared_memory_per_block
    else:
        arch, shared_memory = f"sm_{facts.major}{facts.minor}", facts.shared_memory_per_block_optin
    return Gpu(facts.name, arch, facts.multi_processor_count, shared_memory)


# Read this as `gpu.driver` at each use. A copy made by `from ... import` would miss a replacement.
driver = GpuDriver()
