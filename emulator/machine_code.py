"""Estimates how many machine instructions (SASS) a launch issues, from the PTX that it ran.

`ptxas` assembles the kernel again, with each statement's line as its source line. A basic block of
the machine code then runs as often as the statements that it came from.
"""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import triton

from emulator import build, ptx
from emulator.device import LaunchRecord
from emulator.errors import EmulationError
from packattn.backends.cuda.compiler import find_nvcc

_LISTED = re.compile(
    r'^(?:\s*//## File "[^"]*", line (?P<line>\d+)|(?P<label>\S+):$'
    r"|\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(?P<opcode>[\w.]+))",
    re.MULTILINE,
)
_ENDS_BLOCK = re.compile(r"(BRA|BRX|CALL|EXIT|RET)\b")
# Each comes from one statement. `ptxas` may copy it, but does not move it out of its loop. HGMMA is
# not among them because its lines are loose, nor LDS because `cp.async` makes idle ones.
_ANCHOR = re.compile(r"(HMMA|LDG|LDGSTS|LDSM|STG|STSM?|BAR|ATOMG?|REDG?|UTMA(LDG|STG))\b")


class MachineInstruction(NamedTuple):
    opcode: str
    line: int  # of the PTX


def issued(launch: LaunchRecord) -> Counter[str]:
    """By opcode, each counted once for a warp."""
    entry = launch.program.entry
    runs = {s.line: count for s, count in zip(entry.body.statements, launch.issued, strict=True)}
    blocks = _basic_blocks(entry)
    copies = Counter(line for block in blocks for line in _anchors(block))
    counts: Counter[str] = Counter()
    for block in blocks:
        # The median passes over what was hoisted or predicated. Unrolled copies share their runs.
        votes = [runs.get(line, 0) / copies[line] for line in _anchors(block)]
        times = median_low(votes or [runs.get(line, 0) for _, line in block])
        for opcode, _ in block:
            counts[opcode] += round(times)
    return counts


def _anchors(block: list[MachineInstruction]) -> list[int]:
    return [line for opcode, line in block if _ANCHOR.match(opcode)]


@cache
def _basic_blocks(entry: ptx.PtxEntry) -> list[list[MachineInstruction]]:
    """Up to the last exit. Slow paths follow it: retries of a wait, and divergent shuffles."""
    blocks: list[list[MachineInstruction]] = [[]]
    line = 0
    for match in _LISTED.finditer(_listing(entry)):
        line = int(match["line"] or line)
        if match["opcode"]:
            blocks[-1].append(MachineInstruction(match["opcode"], line))
        if match["label"] or _ENDS_BLOCK.match(match["opcode"] or ""):
            blocks.append([])
    blocks = list(filter(None, blocks))
    last = max(index for index, block in enumerate(blocks) if block[-1].opcode == "EXIT")
    return blocks[: last + 1]


def _listing(entry: ptx.PtxEntry) -> str:
    starts = {statement.line for statement in entry.body.statements}
    own_file = 1 + max(map(int, entry.module.files), default=0)
    rows = re.sub(r"\.loc\s[^\n]*", "", entry.module.text).split("\n")
    rows = [f".loc {own_file} {n} 0\n" * (n in starts) + row for n, row in enumerate(rows, 1)]
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "kernel.ptx")
        source.write_text("\n".join([*rows, f'.file {own_file} "kernel.ptx"\n']))
        flags = "-lineinfo", f"-arch={entry.module.target}", f"--entry={entry.name}"
        cubin = build.made("kernel.cubin", [_assembler(entry), *flags, str(source)], [source])
    return build.run([triton.knobs.nvidia.nvdisasm.path, "-c", "-g", str(cubin)])


def _assembler(entry: ptx.PtxEntry) -> str:
    """The oldest `ptxas` at hand that reads the PTX, as a rule that of its own compiler."""
    tools: list[str] = [triton.knobs.nvidia.ptxas.path, triton.knobs.nvidia.ptxas_blackwell.path]
    tools += [str(nvcc.with_name("ptxas"))] if (nvcc := find_nvcc()) else []
    needed = _version(entry.module.text, r"\.version\s+")
    able = [(newest, tool) for tool in tools if (newest := _newest_ptx(tool)) >= needed]
    if not able:
        raise EmulationError(f"{entry.name}: no ptxas at hand reads PTX {needed[0]}.{needed[1]}")
    return min(able)[1]


@cache
def _newest_ptx(ptxas: str) -> tuple[int, int]:
    """CUDA 12.9 has PTX 8.8, and 13.0 has 9.0."""
    major, minor = _version(build.run([ptxas, "--version"]), "release ")
    return major - 4, minor - (major == 12 and minor >= 6)


def _version(text: str, prefix: str) -> tuple[int, int]:
    major, minor = re.findall(prefix + r"(\d+)\.(\d+)", text)[0]
    return int(major), int(minor)
