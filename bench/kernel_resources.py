"""Compile the Triton kernels for any GPU, with none at hand, and print the resources they use.

    python -m bench.kernel_resources --arch sm_80 sm_90 --head-dim 64 128

The package's own launch code picks the tiles and packs the arguments. Only the launch is left out.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

import emulator
import packattn
from emulator.targets import GPU_MODELS
from packattn import tables
from packattn.backends.triton.kernel import CachedKernel
from packattn.backends.triton.tiles import TileConfig

_MMA = r"(?<![.\w])\w+MMA\b"  # HMMA or HGMMA, and not the scalar HFMA2.MMA

# The columns that `main` prints, and their widths.
_COLUMNS = {
    "arch": 6,
    "kernel": 14,
    "tile": 22,
    "head dim": 8,
    "group": 5,
    "shared": 6,
    "registers": 9,
    "spills": 6,
    "mainloops: spills/instructions, prefetch": 0,
}


@dataclass
class KernelBinary:
    name: str
    tile: TileConfig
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
    def mainloops(self) -> list[list[str]]:
        """The instructions of each innermost loop that uses the tensor cores."""
        code = self.machine_code
        jumps = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for at, text in code.items()}
        loops = [range(int(jump[1], 16), at + 1) for at, jump in jumps.items() if jump]
        loops = [loop for loop in loops if count(_MMA, (code[x] for x in code if x in loop))]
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
    """How far a `cp.async` is ahead of its wait at the least, in iterations' worth of MMAs.

    It is 0 for a loop that has no `cp.async`.
    """
    in_flight: list[int] = []  # for each commit group, the MMAs issued before it
    issued, distances = 0, []
    for text in loop * 8:  # more iterations than any pipeline has stages
        issued += count(_MMA, [text])
        if "LDGDEPBAR" in text:
            in_flight.append(issued)
        elif wait := re.search(r"DEPBAR\.LE SB0, 0x(\w+)", text):
            while len(in_flight) > int(wait[1], 16):
                distances.append(issued - in_flight.pop(0))
    return min(distances, default=0) / count(_MMA, loop)


def compile_kernels(
    arch: str,
    dtype: torch.dtype,
    head_dim: int,
    group: int = 1,
    *,
    tree: bool = False,
    **options: Any,
) -> list[KernelBinary]:
    """The kernels of one forward and one backward call, with two KV heads.

    With `return_lse=True`, the LSE gets a gradient too.
    """
    binaries = []

    def record(
        self: CachedKernel, programs: int, key: object, stream: object, arguments: tuple[Any, ...]
    ) -> None:
        compiled = self.function.warmup(*arguments, grid=(programs,), **self.options)
        name = compiled.name.removeprefix("attention_").removeprefix("backward_")
        binaries.append(
            KernelBinary(name + " short" * bool(self.config.max_seqlen), self.tile, compiled)
        )

    q = torch.zeros(8, 2 * group, head_dim, dtype=dtype, requires_grad=True)
    k = torch.zeros(8, 2, head_dim, dtype=dtype)
    uncached = mock.patch.multiple(CachedKernel, launch=record, takes_addresses=lambda *_: False)
    with emulator.compile_only(arch), uncached:
        layout = packattn.Layout.from_tree([4, 4], [-1, 0]) if tree else [0, 8]
        results = packattn.attention(q, k, k, layout, backend="triton", **options)
        torch.autograd.backward(results, results)
    return binaries


def _machine_code_cells(kernel: KernelBinary) -> list[str]:
    loops = (
        f"{spills(loop)}/{len(loop)}, {prefetch_distance(loop):.2f}" for loop in kernel.mainloops
    )
    return [str(kernel.registers), str(spills(kernel.machine_code.values())), "; ".join(loops)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", choices=GPU_MODELS, default=["sm_80", "sm_90"])
    parser.add_argument("--head-dim", "--head-size", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--group", nargs="+", type=int, default=[1], help="query heads per KV head")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--tree", action="store_true", help="the kernels for trees")
    args = parser.parse_args()
    print(f"Triton {triton.__version__}, {args.dtype}. Compiled, not run.")
    widths = list(_COLUMNS.values())
    print(tables.row(list(_COLUMNS), widths, left=3))
    for arch, head_dim, group in itertools.product(args.arch, args.head_dim, args.group):
        for kernel in compile_kernels(
            arch, getattr(torch, args.dtype), head_dim, group, tree=args.tree
        ):
            facts = arch, kernel.name, tuple(kernel.tile), head_dim, group, kernel.shared_memory
            cells = list(map(str, facts))
            if GPU_MODELS[arch].is_nvidia:
                cells += _machine_code_cells(kernel)
            print(tables.row(cells, widths, left=3), flush=True)


if __name__ == "__main__":
    main()
