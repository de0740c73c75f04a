"""The one timer, for every contender and for `packattn tune`.

Tasks are interleaved, in a new order each round, so that drifting clocks and other processes affect
them alike. Each has its own time budget, and is skipped once that is spent. Each sample starts with
a cold cache. On a GPU it is taken with CUDA events. A sleep kernel stalls the stream first, so the
host has queued all of the task's launches before the first one starts. If the task itself waits for
the GPU, the gaps that follow count as its time.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
HostClock: TypeAlias = Callable[[], float]

_WARM_UPS = 2  # the first call compiles, and the second fills the allocator's pool
_MAX_ROUNDS = 200
_CPU_EVICTION_BYTES = 64 << 20
_FASTEST_GPU_HERTZ = 3e9  # a slower clock only lengthens the stall
_LONGEST_STALL = 0.1
_BURST_SECONDS = 0.01  # long enough for the one sync at its end not to count
_MAX_BURST_CALLS = 100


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


class Samples(NamedTuple):
    seconds: list[float]
    host: list[float]  # empty unless the seconds are from device events

    def timing(self) -> Timing:
        host = statistics.median(self.host) if self.host else None
        return Timing.of(self.seconds)._replace(host=host)


def measure(
    tasks: Mapping[Key, Task],
    device: torch.device,
    *,
    seconds: float = 1.0,
    min_rounds: int = 5,
    cold: bool = True,
    clock: HostClock = time.perf_counter,
    eager: bool = False,
) -> dict[Key, Timing]:
    """Time `tasks`, which do their work on `device`.

    Args:
        seconds: In all. Each task gets an equal share, and at least `min_rounds` samples.
        cold: Whether to empty the cache before each sample.
        clock: The host's clock. `time.process_time` leaves out other processes' share of a CPU.
        eager: Whether a GPU too is timed by that clock, so that the host's time counts.
    """
    if min_rounds < 2:
        raise ValueError(f"min_rounds must be at least 2, to give a spread; got {min_rounds}")
    for task in [*map(_as_staged, tasks.values())] * _WARM_UPS:
        task.run(task.prepare())
    found = sample(tasks, device, seconds, min_rounds, cold=cold, clock=clock, eager=eager)
    return {key: samples.timing() for key, samples in found.items()}


def sample(
    tasks: Mapping[Key, Task],
    device: torch.device,
    seconds: float,
    min_rounds: int,
    *,
    cold: bool = True,
    clock: HostClock = time.perf_counter,
    eager: bool = False,
) -> dict[Key, Samples]:
    """Like `measure`, for tasks that are warm already. Returns each sample, not a summary."""
    staged = {key: _as_staged(task) for key, task in tasks.items()}
    evict = _evictor(device) if cold else lambda: None

    def interleave(take: Callable[[Key], float], budget: float) -> dict[Key, list[float]]:
        samples: dict[Key, list[float]] = {key: [] for key in staged}
        spent = dict.fromkeys(staged, 0.0)
        order, shuffle = list(staged), random.Random(0).shuffle
        for finished in range(max(min_rounds, _MAX_ROUNDS)):
            if finished >= min_rounds:
                order = [key for key in order if spent[key] < budget / len(staged)]
            shuffle(order)
            for key in order:
                start = clock()
                samples[key].append(take(key))
                spent[key] += clock() - start
        return samples

    if eager or device.type != "cuda":
        wall = interleave(lambda key: _wall_time(staged[key], device, evict, clock), seconds)
        return {key: Samples(wall[key], []) for key in staged}
    with torch.cuda.device(device):
        host = interleave(lambda key: _host_time(staged[key], clock), seconds / 4)
        high = {key: Timing.of(values).high for key, values in host.items()}
        found = interleave(lambda key: _device_time(staged[key], evict, high[key]), seconds * 3 / 4)
    return {key: Samples(found[key], host[key]) for key in staged}


def back_to_back(
    step: Callable[[], object], device: torch.device, seconds: float, min_rounds: int
) -> Samples:
    """Wall time for each call of a warm `step`, in bursts that end with their only sync."""
    once = _wall_time(_as_staged(step), device, lambda: None, time.perf_counter)
    calls = min(math.ceil(_BURST_SECONDS / once), _MAX_BURST_CALLS)

    def burst() -> None:
        for _ in range(calls):
            step()

    bursts = sample({0: burst}, device, seconds, min_rounds, cold=False, eager=True)[0]
    return Samples([elapsed / calls for elapsed in bursts.seconds], [])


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
    task: Staged, device: torch.device, evict: Callable[[], object], clock: HostClock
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


def _host_time(task: Staged, clock: HostClock) -> float:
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
