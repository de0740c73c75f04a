"""Compiles and links `packattn._C` with ninja. It imports neither torch nor packattn.

`CUDA_HOME` or the `PATH` gives nvcc, `CXX` the host compiler, `MAX_JOBS` the number of compilers
at a time, and `PACKATTN_CUDA_ARCHS` the machine code to make, as in "80,90". Object files
stay in `build/`, where `setup.py` and the emulator share them.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

SOURCES = Path(__file__).resolve().parent

# Code for sm_80 also runs on sm_86 to sm_89, and 90 stands for the kernels in sm90/. For any other
# GPU the driver compiles the PTX.
DEFAULT_ARCHS = ("80", "90", "120")

_COMMON_FLAGS = ("-std=c++17", f"-I{SOURCES}")
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")
_RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $in
"""


class BuildError(RuntimeError):
    pass


def find_nvcc() -> Path | None:
    if home := os.environ.get("CUDA_HOME"):
        found = shutil.which("nvcc", path=Path(home, "bin"))
    else:
        found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    return Path(found) if found else None


def compile_objects() -> list[Path]:
    """Bring the object files up to date, and list them. Processes that ask at once take turns."""
    nvcc = _nvcc()
    archs = _archs(nvcc)
    toolchain = _digest([repr((nvcc, archs, sysconfig.get_config_var("SOABI"))).encode()])
    directory = SOURCES.parent / "build" / f"csrc-{toolchain}"
    directory.mkdir(parents=True, exist_ok=True)
    objects, plan = [], _RULES
    for source in _files(".cu", ".cpp"):
        name = "_".join(source.relative_to(SOURCES).with_suffix(".o").parts)
        compiler = shlex.join([*nvcc, *_COMMON_FLAGS, *_flags(source, archs)])
        escaped = re.sub("([$ :])", r"$\1", str(source))
        plan += f"build {name}: compile {escaped}\n"
        plan += f"  compiler = {compiler.replace('$', '$$')}\n"
        objects.append(directory / name)
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (directory / "build.ninja").write_text(plan)
        log = _run([_ninja(), "-C", str(directory), *jobs])
    if "no work to do" not in log:
        print(log, end="", file=sys.stderr)
    return objects


def link(objects: Iterable[Path], module: Path) -> None:
    """The CUDA runtime goes in statically and stays private, so torch's own does not matter."""
    module.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "--cudart=static", "--no-device-link", "-Xlinker=--exclude-libs=ALL"]
    _run([*_nvcc(), *flags, *map(str, objects), "-o", str(module)])


def _files(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in suffixes)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _flags(source: Path, archs: list[str]) -> list[str]:
    host = f"-Xcompiler={','.join(_HOST_FLAGS)}"
    plain = [host, "-Wno-deprecated-gpu-targets"]  # CUDA 12.8 warns of a default that goes unused
    if source.name == "digest.cpp":
        digest = _digest(path.read_bytes() for path in _files(".cu", ".cuh", ".cpp", ".h", ".py"))
        return [*plain, f'-DPACKATTN_SOURCE_DIGEST="{digest}"']
    if source.suffix == ".cpp":
        headers = _pybind11_headers(), sysconfig.get_path("include")
        return ["-O2", *plain, *(f"-isystem={path}" for path in headers)]
    if source.parent.name == "sm90":  # its instructions exist on that architecture alone
        virtual, archs = "compute_90a", ["90a"] * ("90" in archs)
    else:
        virtual, archs = "compute_80", [arch for arch in archs if arch != "90"]
    code = ",".join([*(f"sm_{arch}" for arch in archs), virtual])
    warnings = "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"
    return ["-O3", host, warnings, f"-gencode=arch={virtual},code=[{code}]"]


def _archs(nvcc: list[str]) -> list[str]:
    known = [name.removeprefix("sm_") for name in _run([*nvcc, "--list-gpu-code"]).split()]
    usable = [arch for arch in known if arch.isdigit() and int(arch) >= 80]
    wanted = os.environ.get("PACKATTN_CUDA_ARCHS", "").replace(",", " ").split()
    for arch in wanted:
        if arch not in usable:
            raise BuildError(
                f"PACKATTN_CUDA_ARCHS names {arch!r}; with this nvcc it takes {', '.join(usable)}"
            )
    return wanted or [arch for arch in DEFAULT_ARCHS if arch in usable]


def _nvcc() -> list[str]:
    nvcc = find_nvcc()
    if nvcc is None:
        home = os.environ.get("CUDA_HOME")
        place = f"CUDA_HOME, {home}, has no bin/nvcc" if home else "it is not on the PATH"
        raise BuildError(f"the CUDA kernels need nvcc, and {place}. Point CUDA_HOME at a toolkit")
    release = re.search(r"release (\d+)\.\d+", _run([str(nvcc), "--version"]))
    if release and int(release[1]) < 12:
        raise BuildError(f"the CUDA kernels need CUDA 12 or later, and {nvcc} is {release[0]}")
    return [str(nvcc), *([f"-ccbin={os.environ['CXX']}"] if os.environ.get("CXX") else [])]


def _pybind11_headers() -> str:
    try:
        import pybind11
    except ImportError:
        raise BuildError("the binding needs pybind11. Install it: pip install pybind11") from None
    return pybind11.get_include()


def _ninja() -> str:
    """Python's own comes first: a ninja of another version would compile everything again."""
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("the CUDA kernels are built with ninja. Install it: pip install ninja")
    return ninja


def _run(command: list[str]) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{result.stdout}")
    return result.stdout
