"""Takes a report through its stages, and saves it after each result."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TextIO

from bench.report import headline, plan, saved
from bench.report.job import Job
from bench.report.plan import Stage
from packattn.backends import gpu, tuning
from packattn.bench import options, results

_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 1.0  # for the watchdogs of a killed stage to end its workers


class Driver:
    def __init__(
        self, report: saved.Report, path: Path, log: TextIO, limit: float | None, tune_budget: float
    ) -> None:
        self.report, self.path, self.log = report, path, log
        self.limit, self.tune_budget = limit, tune_budget
        self.records: dict[str, dict[str, Any]] = report["stages"]
        facts = report["hardware"].get("gpu")
        self.gpu = facts and gpu.Gpu(*(facts[field] for field in gpu.Gpu._fields))
        self._jobs: list[Job] = []
        self._earlier_tuning: object = None

    def plan(self) -> dict[str, Stage]:
        dropped = {*saved.failed_kernels(self.report), *saved.dropped_contenders(self.report)}
        stages = plan.plan(self.gpu and self.gpu.arch, dropped, self.tune_budget)
        return {name: s._replace(limit=self.limit or s.limit) for name, s in stages.items()}

    def choose(self, asked: Collection[str] | None) -> list[str]:
        """Those asked for, or else the unfinished. A fresh machine may need the build again."""
        stages = self.plan()
        chosen = set(asked or ()) or {
            name
            for name in stages
            if self.records.get(name, {}).get("status") not in saved.FINISHED
        }
        if any(stages[name].loads_extension and not stages[name].unfit for name in chosen):
            chosen.add("build")
        return [name for name in stages if name in chosen]

    def run(self, names: Sequence[str], why_stop: Callable[[], str | None]) -> str | None:
        """Returns why it stopped early, if it did."""
        waiting = list(names)
        self._restore_tuning()
        self._earlier_tuning = self._read_tuning()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                while waiting or self._jobs:
                    if reason := why_stop():
                        return reason
                    self._start(waiting, Path(scratch))
                    time.sleep(_POLL_SECONDS * bool(self._jobs))
                    self._poll()
            finally:
                for job in self._jobs:
                    if not job.ended:
                        job.end(saved.CUT_SHORT)
                self._poll()
                saved.write(self.path, self.report)
        return None

    def say(self, text: str) -> None:
        print(text, file=self.log, flush=True)
        with contextlib.suppress(BrokenPipeError):
            print(text, flush=True)

    def _start(self, waiting: list[str], scratch: Path) -> None:
        """Whichever stages at the head of the queue may run beside those that are running."""
        stages = self.plan()
        group = stages[self._jobs[0].name if self._jobs else waiting[0]].group
        for name in list(waiting):
            stage, running = stages[name], [job.name for job in self._jobs]
            if stage.group != group or len(running) >= (options.cores() if group else 1):
                return
            if stage.after in (*running, *waiting):
                continue
            waiting.remove(name)
            failed = saved.failed_kernels(self.report)
            causes = [failed[k] for k in stage.needs if failed.get(k, name) != name]
            if stage.unfit or causes:
                status = "skipped" if stage.unfit else "dropped"
                reason = stage.unfit or f"{causes[0]} failed"
                self.records[name] = {"status": status, "seconds": 0, "reason": reason}
                self.say(f"{name:24} {status}: {reason}")
                continue
            earlier = self.records.get(name, {}).get("result")
            self._jobs.append(job := Job(name, stage, scratch, self.log, earlier))
            self.records[name] = job.record
            if stage.judges:
                job.record["judges"] = stage.judges

    def _poll(self) -> None:
        changed = [job for job in self._jobs if job.poll()]
        failed = saved.failed_kernels(self.report)
        for job in list(self._jobs):
            if not job.ended and failed.keys() & job.stage.needs:
                job.end("dropped")
            if job.ended:
                self._jobs.remove(job)
                self._conclude(job)
        if changed:
            saved.write(self.path, self.report)

    def _conclude(self, job: Job) -> None:
        status = job.record["status"]
        self.say(f"{job.name:24} {status:10} {job.record['seconds']:4.0f} s")
        if status in saved.FAULTS:
            self.say(job.record["output"][-600:])
        if status != "ok" and self.gpu and not self._jobs:
            time.sleep(_SETTLE_SECONDS)
        if job.name == "headline":
            with contextlib.suppress(ValueError):  # no contender ran
                self.say(headline.markdown(self.report))
        if job.name == "tune" and (tuned := self._read_tuning()) != self._earlier_tuning:
            job.record["result"] = tuned
            self._restore_tuning()

    def _read_tuning(self) -> object:
        try:
            return self.gpu and json.loads(tuning.user_file(self.gpu).read_text())
        except (OSError, ValueError):
            return None

    def _restore_tuning(self) -> None:
        """Beside the report, and in the cache of a machine that has not been tuned."""
        if not (self.gpu and (tuned := self.records.get("tune", {}).get("result"))):
            return
        own = tuning.user_file(self.gpu)
        for path in [self.path.parent / "tuned" / own.name] + [own] * (not own.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            results.replace(path, json.dumps(tuned, indent=1) + "\n")
