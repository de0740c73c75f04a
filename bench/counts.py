"""What one forward and backward does, counted on the emulator beside FlashAttention.

    python -m bench.counts --arch sm_90 --workloads gsm8k --shapes 14/2x64 --tokens 4096

These are counts, not speeds. Each contender must pass the accuracy check.
"""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch

import emulator
from bench import cases, fa4
from bench.contenders import CONTENDERS, KERNELS, PEER_VERSIONS, PEERS, forms_for, why_unable
from emulator import machine_code
from packattn import tables
from packattn.backend_checks import accuracy
from packattn.bench import results, workloads
from packattn.bench.case import Case
from packattn.bench.contenders import kernel_of

_HEADER = "touched", "requested", "FLOPs", "PTX", "SASS"
_WIDTHS = (26, *(max(len(title), 5) for title in (*_HEADER, "launches", *_HEADER)))


class Counts(NamedTuple):
    bytes_touched: int
    bytes_requested: int
    tensor_flops: int
    instructions: int  # of the PTX
    launches: int

    @classmethod
    def of(cls, launches: list[emulator.LaunchRecord]) -> Counts:
        sums = {name: sum(getattr(x, name) for x in launches) for name in cls._fields[:-1]}
        return cls(**sums, launches=len(launches))


def make_case(workload: str, tokens: int, group: int, head_dim: int = 128) -> Case:
    """With one KV head."""
    return cases.make_case(workload, tokens, f"{group}/1x{head_dim}")


def checked_launches(contender: str, case: Case, arch: str) -> list[emulator.LaunchRecord]:
    inputs = case.inputs()
    with emulator.gpu(arch) as gpu:
        forward, backward = CONTENDERS[contender](case, inputs)
    accuracy.compare_large(forward | backward, inputs, case.boundaries(), causal=case.causal)
    return gpu.launches


def count(contender: str, case: Case, arch: str) -> Counts:
    return Counts.of(checked_launches(contender, case, arch))


def record(contender: str, case: Case, arch: str) -> dict[str, int]:
    """For a result file: the counts, and the instructions of the machine code."""
    launches = checked_launches(contender, case, arch)
    issued = sum(machine_code.issued(launch).total() for launch in launches)
    return Counts.of(launches)._asdict() | {"machine_instructions": issued}


def start_result(arch: str, peer: str) -> dict[str, Any]:
    result = results.start("counts", "emulated", torch.device("cpu"))
    return result | {"arch": arch, "flash_attn": PEER_VERSIONS[peer], "cases": []}


def floor(case: Case) -> tuple[int, int]:
    """The fewest bytes that any kernel must move, and the FLOPs on visible pairs."""
    forward, backward = case.forward_cost, case.backward_cost
    return forward.bytes + backward.bytes, forward.flops + backward.flops


def _row(name: str, counts: dict[str, int], case: Case, peer: dict[str, int] | None) -> str:
    (least_bytes, useful), rows = floor(case), case.tokens * case.heads
    units = {
        "bytes_touched": (least_bytes, 2),
        "bytes_requested": (least_bytes, 2),
        "tensor_flops": (useful, 2),
        "instructions": (rows, 0),
        "machine_instructions": (rows, 0),
    }
    cells = [f"{counts[field] / unit:.{digits}f}" for field, (unit, digits) in units.items()]
    cells.append(str(counts["launches"]))
    if peer is not None and peer is not counts:
        cells += [f"{counts[field] / peer[field]:.2f}" for field in units]
    return tables.row([f"  {name}", *cells], _WIDTHS)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--workloads", nargs="+", default=list(workloads.QUANTILES), metavar="NAME")
    add("--contenders", nargs="+", choices=CONTENDERS, help="by default, ours and one peer")
    add("--shapes", nargs="+", metavar="HEADS/KV_HEADSxHEAD_DIM", help="by default, four models'")
    add("--groups", nargs="+", type=int, help="or these numbers of query heads on one KV head")
    add("--head-dim", "--head-size", type=int, choices=[64, 128], help="of --groups")
    add("--tokens", type=int, default=8192)
    add("--arch", choices=PEERS, default="sm_80")
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.groups or arguments.head_dim:
        if arguments.shapes:
            parser.error("--shapes gives the heads and the head dim; drop --groups and --head-dim")
        arguments.shapes = [
            f"{group}/1x{arguments.head_dim or 128}" for group in arguments.groups or (1, 4)
        ]
    kernels = map(kernel_of, arguments.contenders or ())
    if "flash-attn-4" in kernels and arguments.arch != fa4.package.ARCH:
        parser.error(f"flash-attn-4 needs --arch {fa4.package.ARCH}")
    return arguments


def main() -> None:
    arguments = _arguments()
    if arguments.json:
        results.require_writable(arguments.json)
    grid = itertools.product(arguments.workloads, arguments.shapes or cases.SHAPES)
    packs = [(shape, cases.make_case(name, arguments.tokens, shape)) for name, shape in grid]
    kernels = map(kernel_of, arguments.contenders or ())
    peer = next((name for name in kernels if name in PEER_VERSIONS), PEERS[arguments.arch])
    defaults = [peer, *(name for name in KERNELS if name not in PEER_VERSIONS)]

    result = start_result(arguments.arch, peer)
    print("Bytes and FLOPs are multiples of the minimum. Instructions, of the PTX and of the")
    print("machine code, are a warp's, for each token and head. The figures after the launches")
    print(f"are those counts divided by {peer}'s.")
    if any(case.has_trees for _, case in packs):
        print(f"On trees, a shared token counts once, and the divisor is {peer}-repeated.")
    for shape, case in packs:
        print(f"\n{tables.row([f'{case.workload}, {shape}', *_HEADER, 'launches'], _WIDTHS)}")
        found: dict[str, dict[str, int]] = {}
        (baseline,) = forms_for(case, [peer])
        names = arguments.contenders or forms_for(case, defaults)
        for name in sorted(names, key=lambda name: name != baseline):
            if reason := why_unable(name, case):
                print(f"  {name}: {reason}")
                continue
            found[name] = record(name, case, arguments.arch)
            print(_row(name, found[name], case, found.get(baseline)), flush=True)
        result["cases"].append(case.summary() | {"contenders": found})
        if arguments.json:
            results.write(arguments.json, result)


if __name__ == "__main__":
    main()
