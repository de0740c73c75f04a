"""One stage's process, and what it has printed and found so far."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any, TextIO

from bench.report.definitions import RESULT, ReportStage
from bench.report.saved import CUT_SHORT, ROOT, without_paths
from packattn.bench.process_tree import ProcessTree

_TAIL = 2000  # characters of a failed stage's output that go into the report


class StageProcess:
    """`record` can be saved at any time. Until the stage ends, its status is "cut short"."""

    def __init__(
        self, name: str, stage: ReportStage, scratch: Path, *, log: TextIO, earlier: Any
    ) -> None:
        """The result of an `earlier` run is kept until this run finishes or has a larger one."""
        self.name, self.stage, self._log, self._earlier = name, stage, log, earlier
        self.record: dict[str, Any] = {"status": CUT_SHORT, "seconds": 0.0}
        if earlier is not None:
            self.record["result"] = earlier
        self.ended = False
        self._result, output = scratch / f"{name}.json", scratch / f"{name}.log"
        self._start, self._printed, self._logged = time.monotonic(), "", 0
        command = [word.replace(RESULT, str(self._result)) for word in stage.command]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (stage.environment or {})
        print(f"[{name}] $ {' '.join(command)}", file=log, flush=True)
        self._tree: ProcessTree | None = None
        with output.open("w") as file:
            self._output = output.open(errors="replace")
            try:
                self._process = subprocess.Popen(
                    command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=file,
                    stderr=file, start_new_session=True,
                )  # fmt: skip
                self._tree = ProcessTree(self._process.pid)
            except FileNotFoundError:
                print(f"{command[0]} is not on the PATH", file=file, flush=True)
                self.end("failed")

    def poll(self) -> bool:
        """Returns whether the record has changed."""
        if self.ended:
            return True
        if (code := self._process.poll()) is not None:
            self.end("failed" if code else "ok")
        elif time.monotonic() - self._start > self.stage.limit:
            self.end("timed out")
        return self.ended or self._collect()

    def end(self, status: str) -> None:
        """Kills the stage's remaining processes, which would otherwise hold the GPU."""
        self.ended = True
        if self._tree:
            self._tree.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        if status != CUT_SHORT:
            self._earlier = None
            self.record.pop("result", None)
        self._collect()
        self._output.close()
        result = self.record.get("result")
        if status == "ok" and isinstance(result, dict) and result.get("passed") == 0:
            status = "skipped"
        self.record["status"] = status
        if status != "ok":
            self.record["output"] = without_paths(self._printed[-2 * _TAIL :])[-_TAIL:]

    def _collect(self) -> bool:
        self._printed += self._output.read()
        stop = len(self._printed) if self.ended else self._printed.rfind("\n") + 1
        for line in self._printed[self._logged : stop].splitlines():
            print(f"[{self.name}] {line}", file=self._log, flush=True)
        self._logged = stop
        self.record["seconds"] = round(time.monotonic() - self._start, 1)
        try:
            result = json.loads(self._result.read_text())
        except (OSError, json.JSONDecodeError):  # it has none yet
            return False
        if self._earlier is not None and len(str(result)) < len(str(self._earlier)):
            return False
        changed = result != self.record.get("result")
        self.record["result"] = result
        return bool(changed)
