"""Compile the Triton kernels for any GPU, with none at hand, and read what they cost.

    python -m bench.kernel_resources --arch sm_80 sm_90 --head-size 64 128

The package's own launch code picks the tiles and packs the arguments. Only the launch is left out.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import packattn
from packattn.backends import gpu
from packattn.backends.triton.kernel import Kernel as Launcher
from packattn.backends.triton.tiles import Tiles

# The most shared memory that a block can have, in bytes.
SHARED_MEMORY = {
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}


@dataclass
class Kernel:
    name: str
    tiles: Tiles
    compiled: Any

    @property
    def shared_memory(self) -> int:
        return int(self.compiled.metadata.shared)

    @cached_property
    def registers(self) -> int:
        return int(re.findall(r"REG:(\d+)", self._dump("-res-usage"))[0])

    @cached_property
    def machine_code(self) -> dict[int, str]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", self._dump("-sass"))
        return {int(address, 16): text for address, text in lines}

    @cached_property
    def inner_loops(self) -> list[list[str]]:
        """The instructions of each innermost loop that uses the tensor cores."""
        code = self.machine_code
        jumps = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for at, text in code.items()}
        loops = [range(int(jump[1], 16), at + 1) for at, jump in jumps.items() if jump]
        loops = [loop for loop in loops if any("MMA" in code[at] for at in code if at in loop)]
        return [
            [text for at, text in code.items() if at in loop]
            for loop in loops
            if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
        ]

    @cached_property
    def ptxas_log(self) -> str:
        """Assembles the PTX again, because Triton does not keep what `ptxas` says."""
        ptx = self.compiled.asm["ptx"]
        (arch,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
        ptxas = get_ptxas(self.compiled.metadata.target.arch).path
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "kernel.ptx").write_text(ptx)
            command = [ptxas, "-v", f"--gpu-name={arch}", "kernel.ptx"]
            run = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
        return run.stderr

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def count(pattern: str, instructions: Iterable[str]) -> int:
    return sum(bool(re.search(pattern, text)) for text in instructions)


def spills(instructions: Iterable[str]) -> int:
    return count(r"\b(LDL|STL)\b", instructions)


def prefetch_distance(loop: list[str]) -> float:
    """The fewest steps' worth of MMAs that are issued between a `cp.async` and the wait for it.

    It is 0 for a loop that has no `cp.async`.
    """
    in_flight: list[int] = []  # for each commit group, the MMAs issued before it
    issued, distances = 0, []
    for text in loop * 8:  # more steps than any pipeline has stages
        issued += "MMA" in text
        if "LDGDEPBAR" in text:
            in_flight.append(issued)
        elif wait := re.search(r"DEPBAR\.LE SB0, 0x(\w+)", text):
            while len(in_flight) > int(wait[1], 16):
                distances.append(issued - in_flight.pop(0))
    return min(distances, default=0) / count("MMA", loop)


def compile_kernels(
    arch: str, dtype: torch.dtype, head_dim: int, group: int = 1, **options: Any
) -> list[Kernel]:
    """The kernels of one forward and one backward call, with two key heads.

    With `return_lse=True`, the LSE gets a gradient too.
    """
    q = torch.zeros(8, 2 * group, head_dim, dtype=dtype, requires_grad=True)
    k = torch.zeros(8, 2, head_dim, dtype=dtype)
    with _compile_only(arch) as kernels:
        results = packattn.attention(q, k, k, [0, 8], backend="triton", **options)
        torch.autograd.backward(results, results)
    return kernels


@contextmanager
def _compile_only(arch: str) -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []

    def record(self: Launcher, programs: int, form: object, arguments: tuple[Any, ...]) -> None:
        compiled = self.function.warmup(*arguments, self.shape, grid=(programs,), **self.options)
        name = compiled.name.removeprefix("attention_") + " short" * self.shape.short
        kernels.append(Kernel(name, self.tiles, compiled))

    nvidia = arch.startswith("sm_")
    target = GPUTarget("cuda", int(arch[3:]), 32) if nvidia else GPUTarget("hip", arch, 64)
    # Triton keeps its compiled kernels by device, so each architecture poses as another one.
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: arch)
    facts = gpu.Gpu(arch, arch, 1, SHARED_MEMORY[arch])
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(gpu.driver, "describe", return_value=facts),
        mock.patch.object(Launcher, "launch", record),
    ):
        yield kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", choices=SHARED_MEMORY, default=["sm_80", "sm_90"])
    parser.add_argument("--head-size", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--group", nargs="+", type=int, default=[1])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    args = parser.parse_args()
    print(f"Triton {triton.__version__}, {args.dtype}. Compiled, not run.")
    for arch, head_dim, group in itertools.product(args.arch, args.head_size, args.group):
        for kernel in compile_kernels(arch, getattr(torch, args.dtype), head_dim, group):
            line = f"{arch:7} d={head_dim:<3} G={group} {kernel.name:15} {tuple(kernel.tiles)!s:16}"
            line += f" shared {kernel.shared_memory:6}"
            if arch.startswith("sm_"):
                loops = kernel.inner_loops
                line += f"  registers {kernel.registers:3}"
                line += f"  spills {spills(kernel.machine_code.values()):3}"
                line += f"  in loops {[spills(loop) for loop in loops]} of {list(map(len, loops))}"
                line += f"  prefetch {[round(prefetch_distance(loop), 2) for loop in loops]}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
