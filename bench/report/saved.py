"""The report as a file: which code it measured, how it is continued, and what has failed."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from packattn.bench import results
from packattn.bench.contenders import backend_of

ROOT = Path(__file__).resolve().parents[2]
CUT_SHORT = "cut short"
FAULTS = ("failed", "timed out")
FINISHED = ("ok", *FAULTS)

GpuReport = dict[str, Any]

_CODE = ("packattn", "csrc", "bench", "examples", "tests")
_SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".h")
_FOLDERS = re.compile(r"(?:(?<![\w./)\]])|(?<=-[IL]))/(?:[\w.+@~-]+/)+")


def sources_digest() -> str:
    """Identifies the code. A commit would not: the tree may have no history, or be edited."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in _CODE for path in (ROOT / folder).rglob("*")):
        if path.suffix in _SUFFIXES:
            digest.update(bytes(path.relative_to(ROOT)) + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def why_not_continued(earlier: GpuReport, fresh: GpuReport) -> str | None:
    """Another machine will do, if it has the same GPU model and the same versions."""

    def identity(report: GpuReport) -> dict[str, object]:
        return {
            "kind": report["kind"],
            "sources": report.get("sources"),
            "GPU": report["hardware"].get("gpu", {}).get("name"),
            "versions": report["versions"],
        }

    for field, value in identity(fresh).items():
        if (found := identity(earlier)[field]) != value:
            return f"it has {field} {found}, and this run has {value}"
    return None


def write(path: Path, report: GpuReport) -> None:
    results.replace(path, _dumps(report) + "\n")


def without_paths(text: str) -> str:
    """Paths in the checkout become relative, and others keep only their last part."""
    return _FOLDERS.sub(".../", text.replace(f"{ROOT}/", "./"))


def failed_kernels(report: GpuReport) -> dict[str, str]:
    """Each backend, or "sm80", that has failed, and the stage that found it."""
    return {
        record["judges"]: name
        for name, record in report["stages"].items()
        if "judges" in record and record["status"] in FAULTS
    }


def dropped_contenders(report: GpuReport) -> set[str]:
    """The contenders that hung, crashed or lost the device in the headline.

    One of ours gets another chance once it passes its check: its build may only have been slow.
    """
    stages = report["stages"]
    return {
        name
        for case in stages.get("headline", {}).get("result", {}).get("cases", ())
        for name, row in case["contenders"].items()
        if "dropped" in row and stages.get(f"check-{backend_of(name)}", {}).get("status") != "ok"
    }


def _dumps(value: Any, indent: str = "") -> str:
    """JSON with a line for each contender of a case, not for each number."""
    if _depth(value) <= 2:
        return json.dumps(_scrubbed(value), separators=(",", ":"), allow_nan=False)
    inner = f"{indent} "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_dumps(entry, inner)}" for key, entry in value.items()]
    else:
        lines = [_dumps(entry, inner) for entry in value]
    left, right = "{}" if isinstance(value, dict) else "[]"
    return f"{left}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{right}"


def _depth(value: object) -> int:
    if not isinstance(value, (dict, list)):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _scrubbed(value: object) -> object:
    if isinstance(value, dict):
        return {key: _scrubbed(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_scrubbed(entry) for entry in value]
    return without_paths(value) if isinstance(value, str) else value
