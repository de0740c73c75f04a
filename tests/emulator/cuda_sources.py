"""Compiles a CUDA file of this directory with nvcc and links it against the emulator's runtime."""

import ctypes
import importlib.metadata
from functools import cache
from pathlib import Path

import emulator
from emulator import build
from packattn.backends.cuda.compiler import find_nvcc
from tests.skips import needs


@cache
def load(name, code="arch=compute_90a,code=[compute_90a,sm_90a]", with_cutlass=False):
    return ctypes.CDLL(str(emulator.link([compiled(name, code, with_cutlass)])))


def compiled(name, code, with_cutlass=False):
    needs("g++", "nvcc")
    nvcc, source = find_nvcc(), Path(__file__).with_name(name)
    flags = ["-std=c++17", "-DNDEBUG", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-w"]
    versions = build.run([str(nvcc), "--version"])
    if with_cutlass:
        cutlass = importlib.metadata.distribution("nvidia-cutlass")
        flags.append(f"-I{cutlass.locate_file('cutlass_library/source/include')}")
        versions += cutlass.version
    command = [str(nvcc), *flags, f"-gencode={code}", "-c", str(source)]
    return build.made(f"{source.stem}.o", command, [source], versions)


def pointers(*tensors):
    return [ctypes.c_void_p(x.data_ptr()) for x in tensors]
