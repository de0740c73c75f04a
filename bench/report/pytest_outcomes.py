"""A pytest plugin that reports each outcome at once, since a stage may be killed before its end."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pytest

from packattn.bench import results


class OutcomeRecorder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": []}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
            self.outcomes["failed"].append(report.nodeid)
        elif report.skipped or report.when == "call":
            self.outcomes[report.outcome] += 1
        results.replace(self.path, json.dumps(self.outcomes))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--outcomes", type=Path, metavar="FILE", help="keep the outcomes here, as JSON"
    )


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's controller hears from every worker
        config.pluginmanager.register(OutcomeRecorder(config.getoption("outcomes")))
