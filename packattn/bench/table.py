"""The results of `packattn bench` as text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from packattn import tables
from packattn.bench.contenders import is_ours
from packattn.bench.timer import Timing

LEGEND = """\
Times are medians in ms, with half the interquartile range. `eager` is forward plus backward in a
loop, with the host's time. The rates are for forward plus backward, and count visible pairs only.
`relative` is the time over that of packattn's fastest backend."""


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{min(decimals, 4)}f}"


def flop_unit(rates: Iterable[float]) -> tuple[str, float]:
    """The unit for figures that stand together, and its FLOP/s."""
    return ("TFLOP/s", 1e12) if max(rates) >= 1e12 else ("GFLOP/s", 1e9)


def flop_rate(rate: float) -> str:
    unit, size = flop_unit([rate])
    return f"{figure(rate / size)} {unit}"


def milliseconds(timing: Timing) -> str:
    return f"{figure(timing.median * 1e3)} {f'±{timing.spread:.0%}':>4}"


def shape_of(case: dict[str, Any]) -> str:
    heads = f"{case['heads']} head{'s' * (case['heads'] > 1)} of dim {case['head_size']}"
    if case["kv_heads"] != case["heads"]:
        heads += f" on {case['kv_heads']} KV head{'s' * (case['kv_heads'] > 1)}"
    causal = "causal" if case["causal"] else "not causal"
    model = f"{case['model']}, " if "model" in case else ""
    return f"{model}{case['tokens']:,} tokens, {heads}, {case['dtype']}, {causal}"


def timed(case: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: row for name, row in case["contenders"].items() if row["status"] == "ok"}


def case_table(case: dict[str, Any]) -> str:
    title = (
        f"{case['workload']}: {shape_of(case)}; {case['documents']:,} "
        f"document{'s' * (case['documents'] > 1)} of up to {case['longest']:,}"
    )
    rows = timed(case)
    if not rows:
        return f"{title}\nNo contender ran."
    best = min((row["seconds"] for name, row in rows.items() if is_ours(name)), default=None)
    unit = flop_unit(row["flops_per_second"] for row in rows.values())
    cells = {name: _cells(row, best, *unit) for name, row in rows.items()}
    header = ["", *next(iter(cells.values()))]
    body = [[name, *row.values()] for name, row in cells.items()]
    return f"{title}\n{tables.aligned([header, *body])}"


def _cells(row: dict[str, Any], best: float | None, unit: str, size: float) -> dict[str, str]:
    set_up, forward, backward = (Timing(**row[key]) for key in ("set_up", "forward", "backward"))
    cells = {
        "forward": milliseconds(forward),
        "backward": milliseconds(backward),
        "set-up": figure(max(set_up.median, set_up.host or 0) * 1e3),
    }
    if "eager" in row:
        cells["eager"] = milliseconds(Timing(**row["eager"]))
    if forward.host is not None and backward.host is not None:
        cells["host"] = f"{figure(forward.host * 1e3)} + {figure(backward.host * 1e3)}"
    if row["peak_bytes"] is not None:
        cells["peak MiB"] = figure(row["peak_bytes"] / 2**20)
    cells["tokens/s"] = figure(row["tokens_per_second"])
    cells[unit] = figure(row["flops_per_second"] / size)
    cells["roofline"] = f"{row['roofline_share']:.0%}"
    if best is not None:
        cells["relative"] = f"{row['seconds'] / best:.2f}"
    return cells


def absences(cases: Sequence[dict[str, Any]]) -> str:
    """Each contender that was not timed somewhere, with the reason."""
    where: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for case in cases:
        for name, row in case["contenders"].items():
            if row["status"] != "ok":
                where[name, row["status"], row["reason"]].append(case["workload"])
    lines = []
    for (name, status, reason), workloads in where.items():
        place = "" if len(workloads) == len(cases) else f" on {', '.join(dict.fromkeys(workloads))}"
        lines.append(f"  {name}: {status}{place}: {reason}")
    return "\n".join(["Not timed:", *lines]) if lines else ""


def against_fastest_peer(case: dict[str, Any]) -> tuple[str, str, float] | None:
    """Our fastest backend, the fastest of the others, and how many times as fast ours is."""
    seconds = {name: row["seconds"] for name, row in timed(case).items()}
    ranking = sorted(seconds, key=seconds.__getitem__)
    ours = next(filter(is_ours, ranking), None)
    peer = next((name for name in ranking if not is_ours(name)), None)
    return None if ours is None or peer is None else (ours, peer, seconds[peer] / seconds[ours])


def summary(cases: Iterable[dict[str, Any]]) -> str:
    header = (
        "model",
        "workload",
        "tokens",
        "heads",
        "head dim",
        "packattn's fastest",
        "fastest peer",
    )
    rows = [[*header, "speed-up"]]
    for case in cases:
        if found := against_fastest_peer(case):
            names = case.get("model", ""), case["workload"]
            shape = f"{case['tokens']:,}", f"{case['heads']}/{case['kv_heads']}", case["head_size"]
            rows.append([*names, *map(str, shape), *found[:2], f"{found[2]:.2f}"])
    if len(rows) == 1:
        return ""
    if any(model for model, *_ in rows[1:]):
        return tables.aligned(rows, left=2)
    return tables.aligned([row[1:] for row in rows])
