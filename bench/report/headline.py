"""The report's first stage, `headline`, as a Markdown table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bench.report import saved
from packattn import tables
from packattn.bench import results, table
from packattn.bench.contenders import CONTENDERS, backend_of, is_ours

CaseRecord = dict[str, Any]


def markdown(report: saved.GpuReport) -> str:
    cases = report.get("stages", {}).get("headline", {}).get("result", {}).get("cases", ())
    names = [name for name in CONTENDERS if any(name in table.timed(case) for case in cases)]
    if not names:
        raise ValueError("the report has no headline figures")
    marks = {name: _mark(report, name) for name in names}

    def row(title: str, cell: Callable[[CaseRecord, str], str], name: str) -> list[str]:
        cells = (cell(case, name) if name in table.timed(case) else "" for case in cases)
        return [title + marks[name][0], *cells]

    rows = [["", *map(_title, cases)]]
    rows += [row(f"`{name}`", _microseconds, name) for name in names]
    rows += [row(f"Speed-up of `{name}`", _speed_up, name) for name in filter(is_ours, names)]
    notes = dict.fromkeys(f"{mark} {meaning}" for mark, meaning in marks.values() if mark)
    machine = results.describe(report).replace("\n", ", ")
    paragraphs = [
        f"Microseconds for forward plus backward, causal, in {cases[0]['dtype']}, as device time / "
        f"eager time. A speed-up is over the fastest peer by the same measure. {machine}.",
        tables.markdown(rows),
        *notes,
        table.absences(cases).replace("\n  ", "\n- "),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _title(case: CaseRecord) -> str:
    heads = f"{case['heads']}/{case['kv_heads']} heads of dim {case['head_size']}"
    return f"{case['workload']}, {heads}, {case['tokens']:,} tokens"


def _times(row: dict[str, Any]) -> Sequence[float]:
    return row["seconds"], row["eager"]["median"]


def _microseconds(case: CaseRecord, name: str) -> str:
    return " / ".join(table.figure(time * 1e6) for time in _times(case["contenders"][name]))


def _speed_up(case: CaseRecord, name: str) -> str:
    peers = [_times(row) for peer, row in table.timed(case).items() if not is_ours(peer)]
    measures = zip(_times(case["contenders"][name]), *peers, strict=True)
    return " / ".join(f"{min(theirs) / ours:.2f}" for ours, *theirs in measures if theirs)


def _mark(report: saved.GpuReport, name: str) -> tuple[str, str]:
    backend = backend_of(name)
    if backend in saved.failed_kernels(report):
        return "†", "Its backend failed `packattn check` on this machine, so do not rely on these."
    if backend and report["stages"].get(f"check-{backend}", {}).get("status") != "ok":
        return "‡", "Its results on these packs are right, but `packattn check` has not run on it."
    return "", ""
