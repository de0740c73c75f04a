"""How the kernels fill a GPU and its L2, simulated from their PTX.

    python -m bench.schedules --arch sm_90 --workloads gsm8k --shapes 14/2x64 --launches

These come from assumed costs, and are not speeds. docs/simulation.md gives the method.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import emulator
from bench.cases import SHAPES, make_case
from bench.contenders import CONTENDERS, forms_for, why_unable
from emulator.targets import TARGETS
from packattn import tables
from packattn.bench import results
from packattn.bench.case import Case

_HEADER = "busy", "empty", "DRAM", "kcycles"
_WIDTHS = (34, *(max(len(title), 5) for title in _HEADER * 2))

Launches = Sequence[emulator.SimulatedLaunch]


class Schedule(NamedTuple):
    """Of launches that run one after another."""

    busy_share: float
    empty_share: float
    dram_over_floor: float
    cycles: float

    @classmethod
    def of(cls, launches: Launches, floor: int) -> Schedule:
        cycles = sum(x.cycles for x in launches)
        return cls(
            sum(x.busy_cycles for x in launches) / cycles,
            sum(x.empty_jobs for x in launches) / sum(x.jobs for x in launches),
            sum(x.dram_bytes for x in launches) / floor,
            cycles,
        )

    def cells(self) -> list[str]:
        return [*(f"{share:.2f}" for share in self[:3]), f"{self.cycles / 1000:.1f}"]


def simulate(contender: str, case: Case, arch: str) -> tuple[Launches, Launches]:
    """The launches of the forward, and those of the backward."""
    with emulator.simulated_gpu(arch) as gpu:
        forward, both = (list(gpu.launches) for _ in CONTENDERS[contender](case, case.inputs()))
    return forward, both[len(forward) :]


def _report(name: str, case: Case, arch: str, each_launch: bool) -> dict[str, dict[str, float]]:
    passes = simulate(name, case, arch)
    floors = case.forward_cost.bytes, case.backward_cost.bytes
    forward, backward = map(Schedule.of, passes, floors)
    print(tables.row([f"  {name}", *forward.cells(), *backward.cells()], _WIDTHS), flush=True)
    for side in range(2 * each_launch):
        for launch in passes[side]:
            kernel = (
                launch.name.partition("<")[0]
                .rpartition("::")[2]
                .removeprefix("FlashAttention")[:30]
            )
            cells = [""] * len(_HEADER) * side + Schedule.of([launch], floors[side]).cells()
            print(tables.row([f"    {kernel}", *cells], _WIDTHS))
    return {"forward": forward._asdict(), "backward": backward._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--arch", choices=TARGETS, default="sm_90")
    add("--workloads", nargs="+", default=["gsm8k", "openchat"], metavar="NAME")
    add("--tokens", nargs="+", type=int, default=[4096])
    add("--shapes", nargs="+", default=SHAPES, metavar="HEADS/KV_HEADSxHEAD_DIM")
    add("--contenders", nargs="+", choices=CONTENDERS, help="by default, cuda and triton")
    add("--launches", action="store_true", help="also print a row for each launch")
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.json:
        results.require_writable(arguments.json)

    result = results.start("schedules", "simulated", torch.device("cpu"))
    result.update(arch=arguments.arch, cases=[])
    print(f"Simulated on {arguments.arch}: the forward, then the backward. The busy share of the")
    print("SMs, the share of jobs that are empty, DRAM traffic over the floor, and assumed time.")
    grid = arguments.workloads, arguments.tokens, arguments.shapes
    for workload, tokens, shape in itertools.product(*grid):
        case = make_case(workload, tokens, shape)
        print(f"\n{tables.row([f'{workload}, {tokens}, {shape}', *_HEADER * 2], _WIDTHS)}")
        contenders = {}
        for name in arguments.contenders or forms_for(case, ["cuda", "triton"]):
            if reason := why_unable(name, case):
                print(f"  {name}: {reason}")
            else:
                contenders[name] = _report(name, case, arguments.arch, arguments.launches)
        result["cases"].append(case.summary() | {"contenders": contenders})
        if arguments.json:
            results.write(arguments.json, result)


if __name__ == "__main__":
    main()
