"""Runs the report's stages, and saves the report after each result."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TextIO

from bench.report import definitions, headline, saved
from bench.report.definitions import ReportStage
from bench.report.process import StageProcess
from packattn import devices, tables
from packattn.backends import gpu, tuning
from packattn.bench import results

_COLUMN_WIDTHS = (23, 9, 6)
_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 1.0  # for the watchdogs of a killed stage to end its workers


class StageRunner:
    def __init__(
        self,
        report: saved.GpuReport,
        path: Path,
        log: TextIO,
        *,
        limit: float | None,
        tune_budget: float,
    ) -> None:
        self.report, self.path, self.log = report, path, log
        self.limit, self.tune_budget = limit, tune_budget
        self.records: dict[str, dict[str, Any]] = report["stages"]
        facts = report["hardware"].get("gpu")
        self.gpu = facts and gpu.Gpu(*(facts[field] for field in gpu.Gpu._fields))
        self._running: list[StageProcess] = []
        self._earlier_tuning: object = None

    def stages(self) -> dict[str, ReportStage]:
        dropped = {*saved.failed_kernels(self.report), *saved.dropped_contenders(self.report)}
        stages = definitions.stages(
            self.gpu and self.gpu.arch, dropped=dropped, tune_budget=self.tune_budget
        )
        return {name: s._replace(limit=self.limit or s.limit) for name, s in stages.items()}

    def choose(self, asked: Collection[str] | None) -> list[str]:
        """The stages asked for, or else the unfinished ones, with `build` if they need it."""
        stages = self.stages()
        chosen = set(asked or ()) or {
            name
            for name in stages
            if self.records.get(name, {}).get("status") not in saved.FINISHED
        }
        if any(stages[name].loads_extension and not stages[name].skip_reason for name in chosen):
            chosen.add("build")
        return [name for name in stages if name in chosen]

    def run(self, names: Sequence[str], why_stop: Callable[[], str | None]) -> str | None:
        """Returns why it stopped early, if it did."""
        waiting = list(names)
        self._restore_tuning()
        self._earlier_tuning = self._read_tuning()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                while waiting or self._running:
                    if reason := why_stop():
                        return reason
                    self._start(waiting, Path(scratch))
                    time.sleep(_POLL_SECONDS * bool(self._running))
                    self._poll()
            finally:
                for process in self._running:
                    if not process.ended:
                        process.end(saved.CUT_SHORT)
                self._poll()
                saved.write(self.path, self.report)
        return None

    def say(self, text: str) -> None:
        print(text, file=self.log, flush=True)
        with contextlib.suppress(BrokenPipeError):
            print(text, flush=True)

    def _start(self, waiting: list[str], scratch: Path) -> None:
        """Starts the stages at the head of the queue that may run beside the running ones."""
        stages = self.stages()
        group = stages[self._running[0].name if self._running else waiting[0]].group
        for name in list(waiting):
            stage, running = stages[name], [process.name for process in self._running]
            if stage.group != group or len(running) >= (devices.cores() if group else 1):
                return
            if stage.after in (*running, *waiting):
                continue
            waiting.remove(name)
            failed = saved.failed_kernels(self.report)
            causes = [failed[k] for k in stage.needs if failed.get(k, name) != name]
            if stage.skip_reason or causes:
                status = "skipped" if stage.skip_reason else "dropped"
                reason = stage.skip_reason or f"{causes[0]} failed"
                self.records[name] = {"status": status, "seconds": 0, "reason": reason}
                self.say(tables.row([name, f"{status}: {reason}"], _COLUMN_WIDTHS, left=2))
                continue
            earlier = self.records.get(name, {}).get("result")
            process = StageProcess(name, stage, scratch, log=self.log, earlier=earlier)
            self._running.append(process)
            self.records[name] = process.record
            if stage.judges:
                process.record["judges"] = stage.judges

    def _poll(self) -> None:
        changed = [process for process in self._running if process.poll()]
        failed = saved.failed_kernels(self.report)
        for process in list(self._running):
            if not process.ended and failed.keys() & process.stage.needs:
                process.end("dropped")
            if process.ended:
                self._running.remove(process)
                self._conclude(process)
        if changed:
            saved.write(self.path, self.report)

    def _conclude(self, process: StageProcess) -> None:
        status = process.record["status"]
        cells = process.name, status, f"{process.record['seconds']:.0f} s"
        self.say(tables.row(cells, _COLUMN_WIDTHS, left=2))
        if status in saved.FAULTS:
            self.say(process.record["output"][-600:])
        if status != "ok" and self.gpu and not self._running:
            time.sleep(_SETTLE_SECONDS)
        if process.name == "headline":
            with contextlib.suppress(ValueError):  # no contender ran
                self.say(headline.markdown(self.report))
        if process.name == "tune" and (tuned := self._read_tuning()) != self._earlier_tuning:
            process.record["result"] = tuned
            self._restore_tuning()

    def _read_tuning(self) -> object:
        try:
            return self.gpu and json.loads(tuning.user_file(self.gpu).read_text())
        except (OSError, ValueError):
            return None

    def _restore_tuning(self) -> None:
        """Writes the tuning file beside the report, and into this machine's cache if missing."""
        if not (self.gpu and (tuned := self.records.get("tune", {}).get("result"))):
            return
        own = tuning.user_file(self.gpu)
        for path in [self.path.parent / "tuned" / own.name] + [own] * (not own.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            results.replace(path, json.dumps(tuned, indent=1) + "\n")
