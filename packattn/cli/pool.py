"""Runs the trials of `packattn tune` in other processes, several at once and within a deadline.

A kernel that faults leaves its process without a GPU, and one that hangs never returns.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from packattn.bench.workers import Failed, Worker, ready

Key = TypeVar("Key")
Result = TypeVar("Result")


class Pool:
    def __init__(self, size: int, time_limit: float) -> None:
        """`time_limit` is the seconds that one trial may take."""
        self._size, self._time_limit = size, time_limit
        self._idle: list[Worker] = []

    def run(
        self, trials: Mapping[Key, Callable[[], Result]], deadline: float, alone: bool = False
    ) -> Iterator[tuple[Key, Result | Failed]]:
        """Yields each trial's outcome as it ends. One that has not ended by `deadline` has none.

        Trials start in order, one at a time if `alone`. `deadline` is a `time.monotonic()`.
        """
        waiting = list(trials)
        running: dict[Worker, tuple[Key, float]] = {}  # with the time at which it counts as hung
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < (1 if alone else self._size):
                    worker, key = self._idle.pop() if self._idle else Worker(), waiting.pop(0)
                    running[worker] = key, time.monotonic() + self._time_limit
                    worker.submit(trials[key])
                first_limit = min(deadline, *(limit for _, limit in running.values()))
                ended = ready(running, max(first_limit - time.monotonic(), 0))
                for worker, (key, limit) in list(running.items()):
                    if worker in ended or limit <= time.monotonic():
                        del running[worker]
                        yield key, self._outcome(worker, worker in ended)
        finally:
            for worker in running:
                worker.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _outcome(self, worker: Worker, has_ended: bool) -> Any:
        try:
            if not has_ended:
                raise Failed(f"it did not finish within {self._time_limit:g} s")
            result = worker.result()
        except Failed as failure:
            worker.close()  # a CUDA error may be sticky
            return failure
        self._idle.append(worker)
        return result
