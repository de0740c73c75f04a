"""How much tensor memory a function needs, and how much there is."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

import torch


def peak_bytes(function: Callable[[], object], device: torch.device) -> int | None:
    """The most that the tensors made by `function` hold at once. None if torch cannot tell."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    # The CPU allocator keeps no statistics, but it tells the profiler of each allocation.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def total_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
