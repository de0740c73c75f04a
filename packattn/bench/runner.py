"""Runs every contender on every case, so that neither a fault nor a compiler disturbs a timing.

All contenders warm up in parallel. Those that are ready are then timed together, which is called a
wave: on each case they run one at a time, for a few rounds. A contender that is still compiling is
paused meanwhile, and is timed in a later wave.
"""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from packattn.bench import measurement, processes, timer, workers
from packattn.bench.case import Case
from packattn.bench.ceilings import Ceilings, measure_ceilings
from packattn.bench.measurement import ContenderFactory, ContenderRecord, Measurement
from packattn.bench.processes import BenchmarkSettings, ContenderProcess

COMPILE_WAIT_SECONDS = 50.0  # how long a wave waits for the slowest compile
_RETRY_SECONDS = 10.0
_ROUNDS = 3
_LONGEST_OVERRUN = 2.0  # seconds past its share of a case, after which its rounds are skipped


class Benchmark:
    def __init__(
        self,
        cases: Sequence[Case],
        contenders: Mapping[str, ContenderFactory],
        settings: BenchmarkSettings,
    ) -> None:
        self.cases, self.contenders, self.settings = cases, contenders, settings
        self.ceilings: Ceilings | None = None
        self.warm_up_seconds: dict[str, float] = {}
        self._rows: list[dict[str, ContenderRecord]] = [{} for _ in cases]
        self._processes: list[ContenderProcess] = []
        self._wave = 0

    def record(self, index: int) -> dict[str, Any]:
        """What is known so far of a case."""
        rows = self._rows[index]
        ordered = {name: rows[name] for name in self.contenders if name in rows}
        return {**self.cases[index].summary(), "contenders": ordered}

    def is_finished(self, index: int) -> bool:
        return not any(index in process.cases for process in self._processes)

    def steps(self) -> Generator[None, None, None]:
        """Do the work, and yield whenever there is more to record."""
        try:
            for name, make in self.contenders.items():
                for cases in processes.divide(name, self.cases, self.settings.isolate):
                    self._processes.append(ContenderProcess(name, make, cases, self.settings))
            wait = COMPILE_WAIT_SECONDS
            while self._unfinished(warm=True) or self._unfinished(warm=False):
                yield from self._warm_up(wait)
                cold = self._unfinished(warm=False)
                with processes.paused(cold, self.cases[0].device) as is_idle:
                    if is_idle:
                        yield from self._time_wave()
                    else:
                        _say("The GPU may be busy, so the timing waits for the warm-up")
                wait = COMPILE_WAIT_SECONDS if is_idle else _RETRY_SECONDS
        finally:
            for process in self._processes:
                process.close()

    def _unfinished(self, *, warm: bool) -> list[ContenderProcess]:
        return [process for process in self._processes if process.cases and process.warm == warm]

    def _warm_up(self, wait: float) -> Iterator[None]:
        """Until all are warm, or until some are and `wait` seconds have passed."""
        start = last = time.monotonic()
        while cold := self._unfinished(warm=False):
            if last > start + wait and self._unfinished(warm=True):
                return
            workers.ready([process.worker for process in cold if process.worker], 0.2)
            elapsed = time.monotonic() - last
            last += elapsed
            for process in cold:
                if process.cases and self._advance(process, elapsed):
                    yield

    def _advance(self, process: ContenderProcess, elapsed: float) -> bool:
        """Returns whether there is more to record."""
        try:
            ruled_out = process.advance(elapsed)
        except workers.Failed as failure:
            self._drop(process, failure, "its warm-up")
            return True
        for index, record in ruled_out.items():
            self._rows[index][process.name] = record
            self._finish(process, index)
        if process.cases and process.warm:
            self.warm_up_seconds[process.name] = process.spent
            _say(f"{process.name} is ready after {process.spent:.0f} s")
        return bool(ruled_out)

    def _time_wave(self) -> Iterator[None]:
        self._wave += 1
        if self.ceilings is None:
            self.ceilings = measure_ceilings(self.cases[0].device, self.cases[0].dtype)
            torch.cuda.empty_cache()
        for index in range(len(self.cases)):
            if wave := [p for p in self._unfinished(warm=True) if index in p.cases]:
                yield from self._time_case(index, wave, self.ceilings)

    def _time_case(
        self, index: int, wave: list[ContenderProcess], ceilings: Ceilings
    ) -> Iterator[None]:
        case, rows = self.cases[index], self._rows[index]
        rounds: dict[ContenderProcess, list[Measurement]] = {process: [] for process in wave}
        shuffle = random.Random(index).shuffle
        for _ in range(_ROUNDS):
            shuffle(wave)
            for process in wave:
                absent = sum(row["status"] != "ok" for row in rows.values())
                share = self.settings.seconds / max(len(self.contenders) - absent, 1)
                spent = sum(measured.seconds for measured in rounds[process])
                if index not in process.cases or spent > share + _LONGEST_OVERRUN:
                    continue
                measure = partial(
                    measurement.measure, process.make, case, ceilings=ceilings,
                    seconds=share / _ROUNDS, check=not rounds[process],
                )  # fmt: skip
                try:
                    measured = process.call(measure, self.settings.time_limit)
                except workers.Failed as failure:
                    self._drop(process, failure, case.workload)
                    continue
                if measured.samples:
                    rounds[process].append(measured)
                    figures = _figures(case, ceilings, rounds[process])
                    rows[process.name] = figures | {"wave": self._wave}
                else:
                    rows[process.name] = measured.record
                    self._finish(process, index)
            yield
        for process in wave:
            self._finish(process, index)
        yield

    def _finish(self, process: ContenderProcess, index: int) -> None:
        process.cases.pop(index, None)
        if not process.cases:
            process.close()

    def _drop(self, faulty: ContenderProcess, failure: workers.Failed, where: str) -> None:
        """A contender that hangs, crashes or loses its device is dropped from all later cases."""
        reason = f"dropped after a fault in {where}: {measurement.brief(str(failure))}"
        _say(f"{faulty.name} is {reason}\n{failure.__cause__ or ''}".strip())
        for process in self._processes:
            if process.name == faulty.name:
                for index in process.cases:
                    self._rows[index][process.name] = {
                        "status": "failed", "reason": reason, "dropped": True,
                    }  # fmt: skip
                process.close()


def _figures(case: Case, ceilings: Ceilings, rounds: Sequence[Measurement]) -> ContenderRecord:
    timings = {}
    for phase in rounds[0].samples:
        parts = [measured.samples[phase] for measured in rounds]
        pooled = [x for p in parts for x in p.seconds], [x for p in parts for x in p.host]
        timings[phase] = timer.Samples(*pooled).timing()
    seconds = timings["forward"].median + timings["backward"].median
    costs = case.forward_cost, case.backward_cost
    return {
        **rounds[0].record,
        **{phase: timing._asdict() for phase, timing in timings.items()},
        "seconds": seconds,
        "tokens_per_second": case.tokens / seconds,
        "flops_per_second": sum(cost.flops for cost in costs) / seconds,
        "roofline_share": sum(map(ceilings.floor, costs)) / seconds,
    }


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
