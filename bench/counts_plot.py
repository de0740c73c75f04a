"""The README's picture, from results of `bench.counts`. Each gets a row.

python -m bench.counts_plot bench/results/counts-sm_*.json docs/counts.svg
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from packattn.bench import results
from packattn.bench.workloads import LONG_SETS

_BARS = (  # whether it is with GQA, its place, its colour and its label
    (False, -0.2, "#f2a65a", "No GQA"),
    (True, 0.2, "#b5311b", "GQA, at the shape where packattn does worst"),
)


def our_cuda(workload: str) -> str:
    """The contender to show. FlashAttention's default backward is not deterministic either."""
    return "cuda-nondet" if workload in LONG_SETS else "cuda"


def peer(result: dict[str, Any]) -> str:
    return f"flash-attn-{result['flash_attn'][0]}"


def draw(counted: Sequence[dict[str, Any]], picture: Path) -> None:
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "counts"})
    figure = Figure(figsize=(9, 0.9 + 2 * len(counted)), layout="constrained")
    figure.suptitle(
        "packattn's CUDA kernels over FlashAttention's, forward plus backward, on the emulator.\n"
        "These are counts, not speeds; less is better. * With deterministic=False.",
        fontsize=9,
    )
    rows = figure.subplots(len(counted), 3, sharey="row", squeeze=False)
    for row, result in zip(rows, counted, strict=True):
        panels = {"bytes_touched": "Bytes touched", "tensor_flops": "Tensor FLOPs"}
        if "machine_instructions" in result["cases"][0]["contenders"][peer(result)]:
            panels["machine_instructions"] = "Machine instructions"
        else:
            panels["instructions"] = "PTX instructions"
        for axes, (count, title) in zip(row, panels.items(), strict=True):
            _draw_panel(axes, result, count)
            axes.set_xlabel(title)
        row[0].set_ylabel(f"{result['arch']}, FlashAttention {result['flash_attn'][0]}")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(picture, dpi=150, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, result: dict[str, Any], count: str) -> None:
    names = list(dict.fromkeys(case["workload"] for case in result["cases"]))
    worst: defaultdict[tuple[str, bool], float] = defaultdict(float)
    for case in result["cases"]:
        name, found = case["workload"], case["contenders"]
        bar = name, case["heads"] != case["kv_heads"]
        worst[bar] = max(worst[bar], found[our_cuda(name)][count] / found[peer(result)][count])
    for gqa, shift, colour, label in _BARS:
        places = [index + shift for index in range(len(names))]
        axes.barh(places, [worst[name, gqa] for name in names], 0.4, color=colour, label=label)
    axes.axvline(1, color="#2171b5", linewidth=1.2, label="FlashAttention")
    axes.set(xlim=(0, max(1.15, axes.get_xlim()[1])), ylim=(len(names) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), [name + "*" * (name in LONG_SETS) for name in names])
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw([results.read(path) for path in arguments.counts], arguments.picture)


if __name__ == "__main__":
    main()
