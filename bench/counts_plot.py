"""The README's picture, from a result of `bench.counts`.

python -m bench.counts_plot bench/results/counts-sm_80.json docs/counts.svg
"""

from __future__ import annotations

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from packattn.bench import results
from packattn.bench.workloads import LONG_SETS

_PANELS = {
    "bytes_touched": "Bytes touched",
    "tensor_flops": "Tensor FLOPs",
    "instructions": "PTX instructions",
}
_COLOURS = {1: "#f2a65a", 4: "#b5311b"}  # by GQA group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    result = results.read(arguments.counts)

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "counts"})
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    figure.suptitle(
        f"packattn's CUDA kernels over FlashAttention 2's, forward plus backward, on an emulated "
        f"{result['arch']}.\n"
        "These are counts, not speeds; less is better. * With deterministic=False.",
        fontsize=9,
    )
    for axes, (count, title) in zip(
        figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True
    ):
        for shift, (group, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
            ratios = {}
            for case in result["cases"]:
                if case["heads"] == group * case["kv_heads"]:
                    name, found = case["workload"], case["contenders"]
                    # FlashAttention's default backward is not deterministic either.
                    ours = found["cuda-nondet" if name in LONG_SETS else "cuda"]
                    ratios[name + "*" * (name in LONG_SETS)] = (
                        ours[count] / found["flash-attn-2"][count]
                    )
            places = [index + shift for index in range(len(ratios))]
            label = f"GQA, {group} query heads per KV head" if group > 1 else "No GQA"
            axes.barh(places, list(ratios.values()), 0.4, color=colour, label=label)
        axes.axvline(1, color="#2171b5", linewidth=1.2, label="FlashAttention 2")
        axes.set(
            xlabel=title, xlim=(0, max(1.15, axes.get_xlim()[1])), ylim=(len(ratios) - 0.4, -0.6)
        )
        axes.set_yticks(range(len(ratios)), list(ratios))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(arguments.picture, dpi=150, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
