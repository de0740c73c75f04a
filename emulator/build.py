"""Compiles the emulator's C++ on first use, into a cache outside the source tree."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from emulator.errors import EmulationError

# The executor needs signed overflow to wrap, and no fused operation that it did not ask for.
_FLAGS = (
    *("-std=c++20", "-O3", "-march=native", "-fPIC", "-fvisibility=hidden"),
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-Wall", "-Wno-psabi"),
)


def cache_directory() -> Path:
    if chosen := os.environ.get("PACKATTN_EMULATOR_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "packattn", "emulator")


def compile_directory(directory: Path) -> list[Path]:
    """An object file for each source in `directory`, whose headers lie beside it."""
    headers = sorted(directory.glob("*.h"))

    def compile_one(source: Path) -> Path:
        command = [*_compiler(), *_FLAGS, "-c", str(source)]
        return made(f"{source.stem}.o", command, [source, *headers], _machine())

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        return list(pool.map(compile_one, sorted(directory.glob("*.cpp"))))


def shared_library(name: str, objects: Sequence[Path]) -> Path:
    return made(name, [*_compiler(), "-shared", "-Wl,-Bsymbolic", *map(str, objects)], objects)


def made(name: str, command: Sequence[str], inputs: Iterable[Path], salt: str = "") -> Path:
    """The file that `command -o FILE` makes. Processes that ask at once make it once."""
    digest = hashlib.sha256(salt.encode())
    paths = {str(path): path.read_bytes() for path in inputs}
    for part in (*(word.encode() for word in command if word not in paths), *paths.values()):
        digest.update(hashlib.sha256(part).digest())
    result = cache_directory() / digest.hexdigest()[:24] / name
    if not result.exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        with (result.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result.exists():
                unfinished = result.with_name(f"unfinished-{name}")
                run([*command, "-o", str(unfinished)])
                unfinished.rename(result)
    return result


def run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        raise EmulationError(f"the emulator needs {command[0]}, which is not installed") from None
    if result.returncode:
        raise EmulationError(f"{shlex.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


@cache
def _machine() -> str:
    """The compiler's version and what -march=native means here, since caches get shared."""
    return run([*_compiler(), "-march=native", "-dM", "-E", "-x", "c++", "-"])
