"""What one forward and backward does, counted on the emulator beside FlashAttention 2.

    python -m bench.counts --workloads gsm8k --groups 1 4

These are counts, not speeds. Each contender must pass the accuracy check.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

import torch

import emulator
from bench import fa2
from bench.contenders import CONTENDERS
from packattn import tables
from packattn.backend_checks import accuracy
from packattn.bench import results, workloads
from packattn.bench.case import Case

_HEADER = "touched", "requested", "FLOPs", "instructions", "launches"
_WIDTHS = (15, *map(len, _HEADER))


class Counts(NamedTuple):
    bytes_touched: int
    bytes_requested: int
    tensor_flops: int
    instructions: int
    launches: int

    @classmethod
    def of(cls, launches: list[emulator.LaunchRecord]) -> Counts:
        sums = {name: sum(getattr(x, name) for x in launches) for name in cls._fields[:-1]}
        return cls(**sums, launches=len(launches))


def make_case(workload: str, tokens: int, group: int, head_dim: int = 128) -> Case:
    """One KV head: every count is proportional to their number."""
    lengths = tuple(workloads.lengths_of(workload, tokens))
    return Case(
        workload, lengths, heads=group, kv_heads=1, head_dim=head_dim, dtype=torch.bfloat16,
        device=torch.device("cpu"),
    )  # fmt: skip


def count(contender: str, case: Case, arch: str) -> Counts:
    inputs = case.inputs()
    with emulator.gpu(arch) as gpu:
        forward, backward = CONTENDERS[contender](case, inputs)
    accuracy.compare_large(forward | backward, inputs, case.offsets, causal=case.causal)
    return Counts.of(gpu.launches)


def floor(case: Case) -> tuple[int, int]:
    """The fewest bytes that any kernel must move, and the FLOPs on visible pairs."""
    forward, backward = case.forward_cost, case.backward_cost
    return forward.bytes + backward.bytes, forward.flops + backward.flops


def _row(name: str, counts: Counts, case: Case, peer: Counts | None) -> str:
    least_bytes, useful = floor(case)
    cells = [
        f"  {name}",
        f"{counts.bytes_touched / least_bytes:.2f}",
        f"{counts.bytes_requested / least_bytes:.2f}",
        f"{counts.tensor_flops / useful:.2f}",
        f"{counts.instructions / case.tokens / case.heads:.0f}",
        str(counts.launches),
    ]
    if peer is not None and peer is not counts:
        cells += [f"{ours / theirs:.2f}" for ours, theirs in zip(counts[:4], peer, strict=False)]
    return tables.row(cells, _WIDTHS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--workloads", nargs="+", default=list(workloads.QUANTILES), metavar="NAME")
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=[x for x in CONTENDERS if x != "flash-attn-4"],
    )
    add("--groups", nargs="+", type=int, default=[1, 4], help="GQA groups: query heads per KV head")
    add("--head-dim", "--head-size", type=int, choices=[64, 128], default=128)
    add("--tokens", type=int, default=8192)
    add("--arch", choices=["sm_80", "sm_89", "sm_90"], default="sm_80")
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.json:
        results.require_writable(arguments.json)

    result = results.start("counts", "emulated", torch.device("cpu"))
    result.update(arch=arguments.arch, flash_attn=fa2.source.VERSION, cases=[])
    print("Bytes and FLOPs are multiples of the minimum. Instructions are a warp's, for each token")
    print("and head. The last four figures are those counts divided by FlashAttention 2's.")
    for workload in arguments.workloads:
        for group in arguments.groups:
            case = make_case(workload, arguments.tokens, group, arguments.head_dim)
            print(f"\n{tables.row([f'{workload}, G={group}', *_HEADER], _WIDTHS)}")
            found: dict[str, Counts] = {}
            for name in arguments.contenders:
                found[name] = count(name, case, arguments.arch)
                print(_row(name, found[name], case, found.get("flash-attn-2")), flush=True)
            contenders = {name: counts._asdict() for name, counts in found.items()}
            result["cases"].append(case.summary() | {"contenders": contenders})
            if arguments.json:
                results.write(arguments.json, result)


if __name__ == "__main__":
    main()
