"""Runs every contender on every case, so that neither a fault nor a compiler disturbs a timing.

All contenders warm up at once. Those that are ready then form a wave: on each case they take turns,
one at a time, for a few rounds. A slow compile is paused meanwhile, and joins a later wave.
"""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from packattn.bench import lanes, timer, turns, workers
from packattn.bench.case import Case
from packattn.bench.ceilings import Ceilings, measure_ceilings
from packattn.bench.lanes import Lane, Settings

PATIENCE = 50.0  # seconds for which a wave waits for the slowest compile
_RETRY_SECONDS = 10.0
_ROUNDS = 3
_LONGEST_OVERRUN = 2.0  # seconds past its share of a case, after which a contender sits out


class Run:
    def __init__(
        self, cases: Sequence[Case], contenders: Mapping[str, turns.Make], settings: Settings
    ) -> None:
        self.cases, self.contenders, self.settings = cases, contenders, settings
        self.ceilings: Ceilings | None = None
        self.warm_up_seconds: dict[str, float] = {}
        self._rows: list[dict[str, turns.Record]] = [{} for _ in cases]
        self._lanes: list[Lane] = []
        self._wave = 0

    def record(self, index: int) -> dict[str, Any]:
        """What is known so far of a case."""
        rows = self._rows[index]
        ordered = {name: rows[name] for name in self.contenders if name in rows}
        return {**self.cases[index].summary(), "contenders": ordered}

    def is_finished(self, index: int) -> bool:
        return not any(index in lane.cases for lane in self._lanes)

    def steps(self) -> Generator[None, None, None]:
        """Do the work, and yield whenever there is more to record."""
        try:
            for name, make in self.contenders.items():
                for cases in lanes.divide(name, self.cases, self.settings.isolate):
                    self._lanes.append(Lane(name, make, cases, self.settings))
            patience = PATIENCE
            while self._open(True) or self._open(False):
                yield from self._warm_up(patience)
                with lanes.paused(self._open(False), self.cases[0].device) as is_quiet:
                    if is_quiet:
                        yield from self._time_wave()
                    else:
                        _say("The GPU may be busy, so the timing waits for the warm-up")
                patience = PATIENCE if is_quiet else _RETRY_SECONDS
        finally:
            for lane in self._lanes:
                lane.close()

    def _open(self, warm: bool) -> list[Lane]:
        return [lane for lane in self._lanes if lane.cases and lane.warm == warm]

    def _warm_up(self, patience: float) -> Iterator[None]:
        """Until all are warm, or until some are and `patience` has run out."""
        start = last = time.monotonic()
        while (cold := self._open(False)) and not (last > start + patience and self._open(True)):
            workers.ready([lane.worker for lane in cold if lane.worker], 0.2)
            elapsed = time.monotonic() - last
            last += elapsed
            for lane in cold:
                if lane.cases and self._advance(lane, elapsed):
                    yield

    def _advance(self, lane: Lane, elapsed: float) -> bool:
        """Returns whether there is more to record."""
        try:
            ruled_out = lane.advance(elapsed)
        except workers.Failed as failure:
            self._drop(lane, failure, "its warm-up")
            return True
        for index, record in ruled_out.items():
            self._rows[index][lane.name] = record
            self._finish(lane, index)
        if lane.cases and lane.warm:
            self.warm_up_seconds[lane.name] = lane.spent
            _say(f"{lane.name} is ready after {lane.spent:.0f} s")
        return bool(ruled_out)

    def _time_wave(self) -> Iterator[None]:
        self._wave += 1
        if self.ceilings is None:
            self.ceilings = measure_ceilings(self.cases[0].device, self.cases[0].dtype)
            torch.cuda.empty_cache()
        for index in range(len(self.cases)):
            if wave := [lane for lane in self._open(True) if index in lane.cases]:
                yield from self._time_case(index, wave, self.ceilings)

    def _time_case(self, index: int, wave: list[Lane], ceilings: Ceilings) -> Iterator[None]:
        case, rows = self.cases[index], self._rows[index]
        taken: dict[Lane, list[turns.Turn]] = {lane: [] for lane in wave}
        shuffle = random.Random(index).shuffle
        for _ in range(_ROUNDS):
            shuffle(wave)
            for lane in wave:
                absent = sum(row["status"] != "ok" for row in rows.values())
                share = self.settings.seconds / max(len(self.contenders) - absent, 1)
                spent = sum(turn.seconds for turn in taken[lane])
                if index not in lane.cases or spent > share + _LONGEST_OVERRUN:
                    continue
                arguments = lane.make, case, ceilings, share / _ROUNDS, not taken[lane]
                try:
                    turn = lane.call(partial(turns.take_turn, *arguments), self.settings.time_limit)
                except workers.Failed as failure:
                    self._drop(lane, failure, case.workload)
                    continue
                if turn.samples:
                    taken[lane].append(turn)
                    rows[lane.name] = _figures(case, ceilings, taken[lane]) | {"wave": self._wave}
                else:
                    rows[lane.name] = turn.record
                    self._finish(lane, index)
            yield
        for lane in wave:
            self._finish(lane, index)
        yield

    def _finish(self, lane: Lane, index: int) -> None:
        lane.cases.pop(index, None)
        if not lane.cases:
            lane.close()

    def _drop(self, faulty: Lane, failure: workers.Failed, where: str) -> None:
        """A contender that hangs, crashes or loses its device gets no second chance."""
        reason = f"dropped after a fault in {where}: {turns.brief(str(failure))}"
        _say(f"{faulty.name} is {reason}\n{failure.__cause__ or ''}".strip())
        for lane in self._lanes:
            if lane.name == faulty.name:
                for index in lane.cases:
                    self._rows[index][lane.name] = {
                        "status": "failed", "reason": reason, "dropped": True,
                    }  # fmt: skip
                lane.close()


def _figures(case: Case, ceilings: Ceilings, taken: Sequence[turns.Turn]) -> turns.Record:
    timings = {}
    for phase in taken[0].samples:
        parts = [turn.samples[phase] for turn in taken]
        pooled = [x for p in parts for x in p.seconds], [x for p in parts for x in p.host]
        timings[phase] = timer.Samples(*pooled).timing()
    seconds = timings["forward"].median + timings["backward"].median
    works = case.forward_work, case.backward_work
    return {
        **taken[0].record,
        **{phase: timing._asdict() for phase, timing in timings.items()},
        "seconds": seconds,
        "tokens_per_second": case.tokens / seconds,
        "flops_per_second": sum(work.flops for work in works) / seconds,
        "roofline_share": sum(map(ceilings.floor, works)) / seconds,
    }


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
