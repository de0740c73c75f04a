"""Any workload by its name, whether it holds plain documents or trees."""

from __future__ import annotations

from typing import NamedTuple

from packattn.bench import tree_workloads, workloads

NAMES = (
    f"{', '.join(workloads.QUANTILES)}, skewed, or fixed-N for documents of N tokens; "
    f"for trees, {', '.join(tree_workloads.DRAWN)}, or a shape such as {tree_workloads.EXACT}"
)


class WorkloadPack(NamedTuple):
    workload: str
    lengths: tuple[int, ...]
    parents: tuple[int, ...] | None = None  # with these, `lengths` are the segments of trees


def named(name: str, tokens: int, seed: int = 0) -> WorkloadPack:
    if tree_workloads.has(name):
        return WorkloadPack(name, *tree_workloads.forest_of(name, tokens, seed))
    if workloads.has(name):
        return WorkloadPack(name, tuple(workloads.lengths_of(name, tokens, seed)))
    raise ValueError(f"a workload must be one of {NAMES}; got {name!r}")
