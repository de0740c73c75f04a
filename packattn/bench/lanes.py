"""The contenders' processes, and the warm-up in which they all compile at once."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from packattn.bench import memory, options, results, turns, workers
from packattn.bench.case import Case
from packattn.bench.contenders import COMPILE_AT_RUN_TIME, SLOW_TO_COMPILE, backend_of

_CORES_FOR_A_LANE = 4  # of each contender that compiles, and there are about four of those
_BYTES_FOR_A_LANE = 19 << 30
_IDLE_PERCENT = 2


class Settings(NamedTuple):
    seconds: float  # for the samples of a case, shared equally among its contenders
    isolate: bool  # whether each contender has a process of its own
    time_limit: float  # for a turn
    compile_limit: float  # for starting, or for compiling one case
    build: bool = False  # the CUDA kernels, if they are missing


class Lane:
    """One contender on some of the cases, and the process that it runs in."""

    def __init__(
        self, name: str, make: turns.Make, cases: dict[int, Case], settings: Settings
    ) -> None:
        self.name, self.make, self.cases = name, make, cases  # those that it has yet to run
        self.worker = workers.Worker() if settings.isolate else None
        self.spent = 0.0  # on its warm-up, not counting pauses
        self._steps: deque[tuple[Callable[[], object], float, list[int]]] = deque()
        self._deadline = 0.0
        if self.worker is None:
            return
        build = settings.build and backend_of(name) == "cuda"
        enter = partial(turns.enter, make, list(cases.values()), build)
        self._steps.append((enter, settings.compile_limit, list(cases)))
        if name in COMPILE_AT_RUN_TIME:
            for index, case in cases.items():
                step = partial(turns.warm_up, make, case)
                self._steps.append((step, settings.compile_limit, [index]))
        else:  # only its libraries need loading, so a hang shows sooner
            step = partial(turns.warm_up, make, turns.small(next(iter(cases.values()))))
            self._steps.append((step, settings.time_limit, []))
        self._submit()

    @property
    def warm(self) -> bool:
        return not self._steps

    def advance(self, elapsed: float) -> dict[int, turns.Record]:
        """Move the warm-up on. Returns the cases that it has ruled out, or raises `Failed`."""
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

    def call(self, turn: Callable[[], turns.Turn], time_limit: float) -> turns.Turn:
        if self.worker:
            return self.worker.call(turn, time_limit=time_limit)
        try:
            return turn()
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
    """The cases of each of a contender's lanes. One that compiles has a lane for each shape, as
    far as the cores and the memory go, so that its shapes compile at once."""
    most = 1
    # An autotuner times its candidates, so two of them would mislead each other.
    if isolate and name in COMPILE_AT_RUN_TIME and name not in SLOW_TO_COMPILE:
        room = (memory.total_bytes(cases[0].device) or 0) // _BYTES_FOR_A_LANE
        most = max(min(options.cores() // _CORES_FOR_A_LANE, room), 1)
    shapes: dict[object, int] = {}
    lanes: dict[int, dict[int, Case]] = {}
    for index, case in enumerate(cases):
        shape = case.heads, case.kv_heads, case.head_dim, case.tokens
        lanes.setdefault(shapes.setdefault(shape, len(shapes)) % most, {})[index] = case
    return list(lanes.values())


@contextmanager
def paused(lanes: Sequence[Lane], device: torch.device) -> Iterator[bool]:
    """Stop `lanes` and their compilers. Yields whether the machine is then fit for timing."""
    guards = [lane.worker.guard for lane in lanes if lane.worker and lane.worker.guard]
    for guard in guards:
        guard.pause()
    try:
        yield not lanes or (len(guards) == len(lanes) and is_idle(device))
    finally:
        for lane in lanes:
            if lane.cases and lane.worker and lane.worker.guard:
                lane.worker.guard.resume()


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
