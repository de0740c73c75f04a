"""The one timer, for every contender and for `packattn tune`.

Tasks take turns, in a new order each round, so that drifting clocks and busy neighbours hit them
alike. Each sample starts with a cold cache. On a GPU it is taken with device events, behind a
stalled stream, so the host has queued all of the task's launches before the first one starts. A
task that waits for the device gets no such help, and its gaps count.
"""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Clock: TypeAlias = Callable[[], float]

_WARM_UPS = 2  # the first call compiles, and the second fills the allocator's pool
_MOST_ROUNDS = 200
_CPU_EVICTION_BYTES = 64 << 20
_FASTEST_GPU_HERTZ = 3e9  # a slower clock only lengthens the stall
_LONGEST_STALL = 0.02


class Staged(NamedTuple):
    """A task with an untimed first step, such as the forward before a backward."""

    prepare: Callable[[], Any]
    run: Callable[[Any], object]  # gets what `prepare` returned


Task: TypeAlias = Callable[[], object] | Staged


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    low: float  # first quartile
    high: float  # third quartile
    samples: int
    host: float | None = None  # on a GPU, the median time until the call returns

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, len(samples))

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        return (self.high - self.low) / 2 / self.median if self.median else 0.0


def measure(
    tasks: Mapping[Key, Task],
    device: torch.device,
    *,
    seconds: float = 1.0,
    min_rounds: int = 5,
    cold: bool = True,
    clock: Clock = time.perf_counter,
) -> dict[Key, Timing]:
    """Time `tasks`, which do their work on `device`.

    Args:
        seconds: Rounds go on for about this long in all, and for at least `min_rounds`.
        cold: Whether to empty the cache before each sample.
        clock: The host's clock. `time.process_time` leaves out other processes' share of a CPU.
    """
    if min_rounds < 2:
        raise ValueError(f"min_rounds must be at least 2, to give a spread; got {min_rounds}")
    staged = {key: _as_staged(task) for key, task in tasks.items()}
    for task in [*staged.values()] * _WARM_UPS:
        task.run(task.prepare())
    evict = _evictor(device) if cold else lambda: None

    def take_turns(sample: Callable[[Key], float], budget: float) -> dict[Key, Timing]:
        samples: dict[Key, list[float]] = {key: [] for key in staged}
        order, shuffle, deadline = list(staged), random.Random(0).shuffle, clock() + budget
        for finished in range(max(min_rounds, _MOST_ROUNDS)):
            if finished >= min_rounds and clock() >= deadline:
                break
            shuffle(order)
            for key in order:
                samples[key].append(sample(key))
        return {key: Timing.of(values) for key, values in samples.items()}

    if device.type != "cuda":
        return take_turns(lambda key: _wall_time(staged[key], device, evict, clock), seconds)
    with torch.cuda.device(device):
        host = take_turns(lambda key: _host_time(staged[key], clock), seconds / 4)
        timings = take_turns(
            lambda key: _device_time(staged[key], evict, host[key].high), seconds * 3 / 4
        )
    return {key: timing._replace(host=host[key].median) for key, timing in timings.items()}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _as_staged(task: Task) -> Staged:
    return task if isinstance(task, Staged) else Staged(lambda: None, lambda _: task())


def _evictor(device: torch.device) -> Callable[[], object]:
    """Reads a large buffer. Writing it would leave dirty lines for the timed task to write back."""
    size = _CPU_EVICTION_BYTES
    if device.type == "cuda":
        size = max(size, 4 * torch.cuda.get_device_properties(device).L2_cache_size)
    return torch.ones(size // 4, dtype=torch.float32, device=device).sum


def _wall_time(
    task: Staged, device: torch.device, evict: Callable[[], object], clock: Clock
) -> float:
    state = task.prepare()
    evict()
    synchronize(device)
    start = clock()
    result = task.run(state)
    synchronize(device)
    elapsed = clock() - start
    del result  # freed only now, outside the sample
    return elapsed


def _host_time(task: Staged, clock: Clock) -> float:
    state = task.prepare()
    torch.cuda.synchronize()
    start = clock()
    result = task.run(state)
    elapsed = clock() - start
    del result
    return elapsed


def _device_time(task: Staged, evict: Callable[[], object], host_seconds: float) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    state = task.prepare()
    stall = min(2 * host_seconds + 1e-4, _LONGEST_STALL)
    torch.cuda._sleep(int(stall * _FASTEST_GPU_HERTZ))
    evict()
    start.record()
    task.run(state)
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3
