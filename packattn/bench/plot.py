"""Results as a picture: a row for each shape, with data sets as bars and fixed lengths as lines.

Trees get a row of their own, in which the colour gives the kernel and the hatching the form.
"""

from __future__ import annotations

import importlib
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from packattn.bench import results, table
from packattn.bench.contenders import KERNELS, kernel_of

# packattn in warm colours, FlashAttention's kernels in blue, the rest in green and grey.
_PALETTE = (
    "#d62728", "#8c1515", "#ff7f0e", "#e6a817", "#6baed6", "#2171b5", "#08306b", "#9e9ac8",
    "#17becf", "#74c476", "#238b45", "#bdbdbd", "#8a8a8a", "#4d4d4d",
)  # fmt: skip
_COLOURS = dict(zip(KERNELS, _PALETTE, strict=True))
_HATCHES = {"-repeated": "////", "-gathered": "....", "-gathered-fp32": "xxxx"}
_MOST_LABELS = 56  # that fit side by side


def require_drawable(path: Path) -> None:
    results.require_writable(path)
    formats = _figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"the plot's name must end in a format such as .png or .svg, got {path}")


def draw(result: dict[str, Any], path: Path) -> None:
    panels: defaultdict[str, defaultdict[bool, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for case in result["cases"]:
        if table.timed(case):
            title = table.shape_of(case) + ", trees" * table.has_trees(case)
            panels[title][_fixed_length(case) is not None].append(case)
    if not panels:
        raise ValueError("there is nothing to plot, because no contender ran")

    rows = (row for case in result["cases"] for row in table.timed(case).values())
    unit, size = table.flop_unit(row["flops_per_second"] for row in rows)
    names = {name for case in result["cases"] for name in table.timed(case)}
    legend = max(1, len(names) / 15)  # inches, with the title
    figure = _figure(figsize=(12, legend + 2.8 * len(panels)), layout="constrained")
    figure.suptitle(f"Forward plus backward, measured on {results.describe(result)}", fontsize=9)
    handles: dict[str, Any] = {}
    strips = figure.subfigures(len(panels), squeeze=False)[:, 0]
    for strip, (shape, kinds) in zip(strips, panels.items(), strict=True):
        strip.suptitle(shape, fontsize=10, fontweight="bold")
        order = sorted(kinds)
        ratios = [2 if fixed else 3 for fixed in order]
        row = strip.subplots(1, len(order), squeeze=False, width_ratios=ratios)[0]
        for axes, fixed in zip(row, order, strict=True):
            cases = kinds[fixed]
            (_lines if fixed else _bars)(axes, cases, size)
            axes.set_ylabel(f"{unit} on visible pairs")
            axes.set_ylim(bottom=0)
            axes.spines[["top", "right"]].set_visible(False)
            handles.update(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=150)


def _figure(**options: object) -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure(**options)
    except ImportError:
        raise ImportError("a plot needs matplotlib: install it, or the `plot` extra") from None


def _fixed_length(case: dict[str, Any]) -> int | None:
    return case["longest"] if re.fullmatch(r"fixed-\d+", case["workload"]) else None


def _series(cases: list[dict[str, Any]], unit: float) -> dict[str, dict[int, float]]:
    """Each contender's FLOP/s in `unit`s, by the index of the case."""
    series: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for index, case in enumerate(cases):
        for name, row in table.timed(case).items():
            series[name][index] = row["flops_per_second"] / unit
    return series


def _bars(axes: Any, cases: list[dict[str, Any]], unit: float) -> None:
    series = _series(cases, unit)
    width = 0.8 / len(series)
    for place, (name, rates) in enumerate(series.items()):
        centres = [index - 0.4 + (place + 0.5) * width for index in rates]
        kernel = kernel_of(name)
        bars = axes.bar(
            centres, list(rates.values()), width, label=name, color=_COLOURS[kernel],
            hatch=_HATCHES.get(name.removeprefix(kernel)), edgecolor="white", linewidth=0,
        )  # fmt: skip
        # Rates span two orders of magnitude, so the lowest bars cannot be read from the axis.
        if len(series) * len(cases) <= _MOST_LABELS:
            axes.bar_label(bars, fmt=table.figure, fontsize=6, rotation=90, padding=2)
    axes.margins(x=0.02, y=0.15)
    axes.set_xticks(range(len(cases)), [case["workload"] for case in cases], fontsize=8)


def _lines(axes: Any, cases: list[dict[str, Any]], unit: float) -> None:
    cases = sorted(cases, key=lambda case: case["longest"])
    lengths = [case["longest"] for case in cases]
    for name, rates in _series(cases, unit).items():
        at = [lengths[index] for index in rates]
        axes.plot(at, list(rates.values()), marker=".", label=name, color=_COLOURS[name])
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, map(str, lengths), fontsize=8)
    axes.set_xlabel("tokens in a document")
