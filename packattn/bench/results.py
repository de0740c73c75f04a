"""The result file: the JSON fields that all benchmarks share. docs/benchmarks.md lists them."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import packattn
from packattn.backends import gpu

FORMAT = "packattn-results"
VERSION = 1  # raise it when a field goes or changes its meaning

_PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4")


def start(kind: str, evidence: str, device: torch.device) -> dict[str, Any]:
    """A new result, for the benchmark to add its own fields to."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "evidence": evidence,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": _commit(),
        "hardware": _hardware(device),
        "versions": _versions(),
    }


def require_writable(path: Path) -> None:
    """Fail before a long run, not after it."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")


def write(path: Path, result: dict[str, Any]) -> None:
    replace(path, json.dumps(_rounded(result), indent=1, allow_nan=False) + "\n")


def replace(path: Path, text: str) -> None:
    """Writes atomically where it can, so that a killed process never leaves half a file."""
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    if is_special or not os.access(path.parent, os.W_OK):
        path.write_text(text)
        return
    unfinished = path.with_name(f".{path.name}.part")
    unfinished.write_text(text)
    unfinished.replace(path)


def read(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(result, dict) or result.get("format") != FORMAT:
        raise ValueError(f"{path} is not a packattn result file")
    if result.get("version") != VERSION:
        raise ValueError(f"{path} has version {result.get('version')}, and this reads {VERSION}")
    return result


def describe(result: dict[str, Any]) -> str:
    """The hardware and the versions, for the head of a table."""
    hardware = result["hardware"]
    threads = hardware["threads"]
    machine = f"{hardware['cpu']}, {threads} thread{'s' * (threads != 1)}"
    if "gpu" in hardware:
        machine = f"{hardware['gpu']['name']} ({hardware['gpu']['arch']})"
    elif hardware["device"] != "cpu":
        machine = f"{hardware['device']} on {hardware['cpu']}"
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return f"{machine}\n{versions}" + (f", commit {result['commit']}" if result["commit"] else "")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(entry) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(entry) for entry in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _hardware(device: torch.device) -> dict[str, Any]:
    hardware: dict[str, Any] = {
        "device": device.type,
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda" and (found := gpu.driver.describe(device)):
        memory = torch.cuda.get_device_properties(device).total_memory
        driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        hardware["gpu"] = {**found._asdict(), "memory": memory, "driver": driver.split("\n")[0]}
    return hardware


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _versions() -> dict[str, str]:
    versions = {
        "packattn": packattn.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.cuda.is_available() and torch.backends.cudnn.is_available():
        versions["cudnn"] = str(torch.backends.cudnn.version())
    for package in _PACKAGES:
        if installed := _distribution(package):
            versions[package] = installed.version
    return versions


def _distribution(package: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    """Of the checkout that the package runs from, or of the git URL that pip installed."""
    git = "git", "-C", str(Path(packattn.__file__).parent)
    if output_of(*git, "ls-files", "__init__.py"):  # and not merely inside someone's repository
        return output_of(*git, "describe", "--always", "--dirty", "--exclude=*") or None
    installed = _distribution("packattn")
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return run.stdout.strip()
