"""The shortest way to launch a compiled Triton kernel. It relies on Triton's private details."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from triton import knobs

# Takes the number of programs, the stream and the kernel's arguments.
Launcher = Callable[[int, Any, tuple[object, ...]], object]

_runtime = knobs.runtime
# With any of these, the wrapper has something new to pass on each launch.
_PER_LAUNCH = "global_scratch_size", "profile_scratch_size", "gsan_enabled"


def has_hooks() -> bool:
    """Whether a profiler such as Proton watches launches. A `Launcher` would not tell it."""
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def launcher_for(compiled: Any) -> Launcher:
    """Calls Triton's C function where it can, and else the Python wrapper that Inductor calls.

    That wrapper takes as long as the function, only to add arguments that are fixed. They differ
    between versions, so they are learnt from a call of the wrapper with the function swapped out.
    """
    wrapper = compiled.run
    fixed = compiled.function, compiled.packed_metadata, None, None, None  # three for the hooks
    if hasattr(wrapper, "launch") and not any(getattr(wrapper, x, False) for x in _PER_LAUNCH):
        function, spy, seen = wrapper.launch, copy.copy(wrapper), list[object]()
        spy.launch = lambda *passed: seen.extend(passed)
        stream, argument = object(), object()
        spy(2, 1, 1, stream, *fixed, argument)
        added = tuple(seen[4:-1])
        if seen == [2, 1, 1, stream, *added, (argument,)]:
            return lambda programs, stream, rest: function(programs, 1, 1, stream, *added, rest)
        if seen == [2, 1, 1, stream, *added, argument]:
            return lambda programs, stream, rest: function(programs, 1, 1, stream, *added, *rest)
    return lambda programs, stream, rest: wrapper(programs, 1, 1, stream, *fixed, *rest)
