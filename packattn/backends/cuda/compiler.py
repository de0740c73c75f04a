"""Compiles `csrc/` into the extension module, with nvcc and ninja.

`setup.py` runs this file by itself, so it imports neither torch nor packattn. An arch here is a
compute capability, such as 90. docs/cuda.md lists the environment variables.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parents[2]
IN_CHECKOUT = not (PACKAGE / "csrc").is_dir()  # a wheel has the sources inside the package
SOURCES = (PACKAGE.parent if IN_CHECKOUT else PACKAGE) / "csrc"
ABI = sysconfig.get_config_var("SOABI")

# Code for sm_80 also runs on sm_86 to sm_89, and 90 stands for the kernels in sm90/. For any other
# GPU the driver compiles the PTX.
DEFAULT_ARCHS = (80, 90, 120)
HOPPER_CUDA = 12080  # as CUDART_VERSION counts. An older nvcc spills in the kernels of sm90/
HOPPER_NEEDS = "the sm_90 kernels need nvcc 12.8 or later, since an older one spills registers"
GET_NVCC = (
    "Install packattn's `cuda` extra (`pip install '.[cuda]'` in its source), which has nvcc "
    "beside a torch for CUDA 13, or point CUDA_HOME at a toolkit"
)

_RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $in
"""


class BuildError(RuntimeError):
    """The extension cannot be built. The message has the cause and the cure."""


class Nvcc(NamedTuple):
    path: Path
    version: str  # "13.0.88"
    archs: list[int]  # those that it can compile for, from 80 up

    @property
    def builds_hopper(self) -> bool:
        major, minor, *_ = map(int, self.version.split("."))
        return 1000 * major + 10 * minor >= HOPPER_CUDA

    @property
    def command(self) -> list[str]:
        return [str(self.path), *([f"-ccbin={cxx}"] if (cxx := os.environ.get("CXX")) else [])]


def find_nvcc() -> Path | None:
    """NVIDIA's wheel comes before the PATH: torch pins its version, so it suits the driver."""
    if home := os.environ.get("CUDA_HOME"):
        places = [Path(home, "bin")]
    else:
        places = [place for site in sys.path for place in Path(site).glob("nvidia/cu[0-9]*/bin")]
        places += map(Path, [*os.get_exec_path(), "/usr/local/cuda/bin"])
    found = shutil.which("nvcc", path=os.pathsep.join(map(str, places)))
    return Path(found).absolute() if found else None


def require_nvcc() -> Nvcc:
    if sys.platform != "linux":
        raise BuildError(f"the CUDA kernels build only on Linux, and this is {sys.platform}")
    if (path := find_nvcc()) is None:
        if home := os.environ.get("CUDA_HOME"):
            raise BuildError(f"CUDA_HOME, {home}, has no bin/nvcc. Correct it, or unset it")
        raise BuildError(f"the CUDA kernels need nvcc, and none was found. {GET_NVCC}")
    found = re.search(r"\bV((\d+)\.\d+\.\d+)", _run([str(path), "--version"]))
    if not found or int(found[2]) < 12:
        has = found[1] if found else "of no known version"
        raise BuildError(f"the CUDA kernels need nvcc 12 or later, and {path} is {has}. {GET_NVCC}")
    known = re.findall(r"\bsm_(\d+)\b", _run([str(path), "--list-gpu-code"]))
    return Nvcc(path, found[1], sorted(arch for arch in map(int, known) if arch >= 80))


def named_archs() -> set[int]:
    """The archs in PACKATTN_CUDA_ARCHS."""
    names = os.environ.get("PACKATTN_CUDA_ARCHS", "").replace(",", " ").split()
    for name in names:
        if not name.isdecimal():
            raise BuildError(f"PACKATTN_CUDA_ARCHS names {name!r}; it takes numbers, as in 80,90")
    return set(map(int, names))


def choose_archs(nvcc: Nvcc, needed: Collection[int] | None = None) -> set[int]:
    """The machine code to make: PACKATTN_CUDA_ARCHS, and as much of `needed` as nvcc knows."""
    archs = named_archs()
    for arch in archs.difference(nvcc.archs):
        known = ", ".join(map(str, nvcc.archs))
        raise BuildError(f"PACKATTN_CUDA_ARCHS names '{arch}'; with this nvcc it takes {known}")
    by_default = needed is None and not archs
    archs |= set(nvcc.archs).intersection(DEFAULT_ARCHS if by_default else needed or ())
    if 90 in archs and not nvcc.builds_hopper:
        problem = f"{HOPPER_NEEDS}, and {nvcc.path} is {nvcc.version}. {GET_NVCC}"
        if not by_default:
            raise BuildError(problem)
        print(f"Leaving out sm_90: {problem}", file=sys.stderr)
        archs.remove(90)
    return archs


def sources_digest() -> str:
    """A hash of the sources and their flags. It depends on no path, arch or installed tool."""
    return _digest(
        part
        for path in _files(".cu", ".cuh", ".cpp", ".h")
        for part in (path.relative_to(SOURCES).as_posix(), path.read_bytes(), _flags(path, ()))
    )


def kernels_digest(nvcc: Nvcc) -> str:
    """The module's SOURCE_DIGEST."""
    return f"{sources_digest()}-nvcc-{nvcc.version}"


def compile_objects(nvcc: Nvcc, archs: Collection[int], root: Path | None = None) -> list[Path]:
    """Bring the object files under `root` up to date, under a lock, and list them.

    The default root is the checkout's `build/`, which the extension and the emulator share.
    """
    host = os.environ.get("CXX") or "g++"
    if not (shutil.which(host) or Path(host).is_dir()):
        raise BuildError(f"nvcc's host compiler, {host}, is missing. Install g++, or set CXX")
    ninja, headers, archs = _ninja(), _headers(), sorted(archs)
    toolchain = _digest([nvcc.command, nvcc.version, archs, ABI])
    directory = (root or SOURCES.parent / "build") / f"csrc-{toolchain}"
    identity = [
        f'-DPACKATTN_SOURCE_DIGEST="{kernels_digest(nvcc)}"',
        f'-DPACKATTN_ARCHS="{" ".join(map(str, archs))}"',
    ]
    own_flags = {"bindings.cpp": headers, "digest.cpp": identity}
    objects, ninja_file = [], _RULES
    for source in _files(".cu", ".cpp"):
        name = "_".join(source.relative_to(SOURCES).with_suffix(".o").parts)
        flags = [f"-I{SOURCES}", *_flags(source, archs), *own_flags.get(source.name, ())]
        escaped = re.sub("([$ :])", r"$\1", str(source))
        ninja_file += f"build {name}: compile {escaped}\n"
        command = shlex.join([*nvcc.command, *flags]).replace("$", "$$")
        ninja_file += f"  compiler = {command}\n"
        objects.append(directory / name)
    with locked(directory):
        (directory / "build.ninja").write_text(ninja_file)
        log = _run([*ninja, "-C", str(directory)])
    sys.stderr.write(re.sub(r"(?m)^(ninja: |\[\d+/\d+\] ).*\n", "", log))  # what compilers said
    return objects


def link(nvcc: Nvcc, objects: Iterable[Path], module: Path) -> None:
    """The CUDA runtime goes in statically and stays private, so torch's own does not matter."""
    module.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "--cudart=static", "--no-device-link", "-Xlinker=--exclude-libs=ALL"]
    flags.append(f"-L{nvcc.path.parents[1] / 'lib'}")  # the wheel's nvcc looks in lib64 alone
    _run([*nvcc.command, *flags, *map(str, objects), "-o", str(module)])


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Make `directory` and hold its lock, which the system frees if the process dies."""
    import fcntl  # Windows has none

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _files(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in suffixes)


def _digest(parts: Iterable[object]) -> str:
    encoded = (part if isinstance(part, bytes) else str(part).encode() for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:16]


def _flags(source: Path, archs: Collection[int]) -> list[str]:
    common = ["-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
    if source.suffix == ".cpp":
        return [*common, "-O2", "-Wno-deprecated-gpu-targets"]  # 12.8 warns of an unused default
    if source.parent.name == "sm90":  # its instructions exist on that architecture alone
        virtual, real = "compute_90a", ["sm_90a"] * (90 in archs)
    else:
        left_out = 90 if source.parent.name == "sm80" else None
        virtual, real = "compute_80", [f"sm_{arch}" for arch in archs if arch != left_out]
    code = f"-gencode=arch={virtual},code=[{','.join([*real, virtual])}]"
    warnings = "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"
    return [*common, "-O3", "-lineinfo", warnings, code]


def _headers() -> list[str]:
    try:
        import pybind11
    except ImportError:
        raise BuildError("the binding needs pybind11. Install it: pip install pybind11") from None
    python = sysconfig.get_path("include")
    if not Path(python, "Python.h").exists():
        raise BuildError(f"the binding needs Python.h, and {python} has none. Install python3-dev")
    return [f"-isystem={path}" for path in (pybind11.get_include(), python)]


def _ninja() -> list[str]:
    """Prefers the ninja of this Python's environment: another version would rebuild everything."""
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("the CUDA kernels are built with ninja. Install it: pip install ninja")
    jobs = os.environ.get("MAX_JOBS")
    if jobs and not jobs.isdecimal():
        raise BuildError(f"MAX_JOBS must be a whole number, got {jobs!r}")
    return [ninja, "-j", jobs] if jobs else [ninja]


def _run(command: list[str]) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise BuildError(
            f"{shlex.join(command)} failed:\n{result.stdout}"
            "CUDA_HOME chooses another nvcc, and CXX another host compiler"
        )
    return result.stdout
