"""The contenders' processes, and the warm-up in which they all compile at once."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from packattn import devices
from packattn.bench import measurement, memory, results, workers
from packattn.bench.case import Case
from packattn.bench.contenders import COMPILE_AT_RUN_TIME, SLOW_TO_COMPILE, backend_of
from packattn.bench.measurement import ContenderFactory, ContenderRecord, Measurement

# What the machine needs for each process that a compiling contender gets. About four compile.
_CORES_PER_PROCESS = 4
_BYTES_PER_PROCESS = 19 << 30
_IDLE_PERCENT = 2


class BenchmarkSettings(NamedTuple):
    seconds: float  # for the samples of a case, shared equally among its contenders
    isolate: bool  # whether each contender has a process of its own
    time_limit: float  # for one round of one contender
    compile_limit: float  # for starting, or for compiling one case
    build: bool = False  # the CUDA kernels, if they are missing


class ContenderProcess:
    """One contender on some of the cases: in a worker, or without `isolate` in this process."""

    def __init__(
        self, name: str, make: ContenderFactory, cases: dict[int, Case], settings: BenchmarkSettings
    ) -> None:
        self.name, self.make = name, make
        self.cases = cases  # those that it has yet to run, by their index in the benchmark
        self.worker = workers.Worker() if settings.isolate else None
        self.spent = 0.0  # seconds of warm-up, not counting pauses
        # The warm-up: each step's function, its time limit and the cases that it can rule out.
        self._steps: deque[tuple[Callable[[], object], float, list[int]]] = deque()
        self._deadline = 0.0
        if self.worker is None:
            return
        build = settings.build and backend_of(name) == "cuda"
        start = partial(measurement.start, make, list(cases.values()), build=build)
        self._steps.append((start, settings.compile_limit, list(cases)))
        if name in COMPILE_AT_RUN_TIME:
            for index, case in cases.items():
                step = partial(measurement.warm_up, make, case)
                self._steps.append((step, settings.compile_limit, [index]))
        else:  # only its libraries need loading, so a hang shows sooner
            step = partial(measurement.warm_up, make, measurement.small(next(iter(cases.values()))))
            self._steps.append((step, settings.time_limit, []))
        self._submit()

    @property
    def warm(self) -> bool:
        return not self._steps

    def advance(self, elapsed: float) -> dict[int, ContenderRecord]:
        """Polls the warm-up. Returns the cases that it has ruled out, or raises `Failed`."""
        assert self.worker is not None
        self.spent += elapsed
        _, limit, indices = self._steps[0]
        if not workers.ready([self.worker], 0):
            if self.spent > self._deadline:
                raise workers.Failed(f"it did not finish within {limit:g} s")
            return {}
        found = self.worker.result()
        records = zip(indices, found if isinstance(found, list) else [found], strict=False)
        ruled_out = {index: record for index, record in records if record}
        self._steps.popleft()
        if self._steps and self.cases.keys() - ruled_out.keys():
            self._submit()
        return ruled_out

    def call(self, measure: Callable[[], Measurement], time_limit: float) -> Measurement:
        if self.worker:
            return self.worker.call(measure, time_limit=time_limit)
        try:
            return measure()
        except RuntimeError as error:  # the device is lost
            raise workers.Failed(f"{type(error).__name__}: {error}") from error

    def close(self) -> None:
        self.cases = {}
        if self.worker:
            self.worker.close()

    def _submit(self) -> None:
        assert self.worker is not None
        step, limit, _ = self._steps[0]
        self.worker.submit(step)
        self._deadline = self.spent + limit


def divide(name: str, cases: Sequence[Case], isolate: bool) -> list[dict[int, Case]]:
    """Divides the cases among a contender's processes.

    One that compiles gets a process for each shape, as far as the cores and the memory go, so that
    its shapes compile in parallel.
    """
    most = 1
    # An autotuner times its candidates, so two of them would mislead each other.
    if isolate and name in COMPILE_AT_RUN_TIME and name not in SLOW_TO_COMPILE:
        room = (memory.total_bytes(cases[0].device) or 0) // _BYTES_PER_PROCESS
        most = max(min(devices.cores() // _CORES_PER_PROCESS, room), 1)
    shapes: dict[object, int] = {}
    shares: dict[int, dict[int, Case]] = {}
    for index, case in enumerate(cases):
        shape = case.heads, case.kv_heads, case.head_dim, case.tokens
        shares.setdefault(shapes.setdefault(shape, len(shapes)) % most, {})[index] = case
    return list(shares.values())


@contextmanager
def paused(processes: Sequence[ContenderProcess], device: torch.device) -> Iterator[bool]:
    """Pauses `processes` and their compilers. Yields whether the machine is then idle."""
    trees = [p.worker.tree for p in processes if p.worker and p.worker.tree]
    for tree in trees:
        tree.pause()
    try:
        yield not processes or (len(trees) == len(processes) and is_idle(device))
    finally:
        for process in processes:
            if process.cases and process.worker and process.worker.tree:
                process.worker.tree.resume()


def is_idle(device: torch.device) -> bool:
    """A kernel that hangs goes on running while its process is paused. In doubt, this says no."""
    if device.type != "cuda":
        return device.type == "cpu"
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
    for _ in range(4):
        time.sleep(0.5)  # the driver averages over as much as a second
        percent = results.output_of("nvidia-smi", gpu, *query)
        if percent.isdecimal() and int(percent) <= _IDLE_PERCENT:
            return True
    return False
