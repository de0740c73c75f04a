"""The results of `packattn bench` as text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from packattn import tables
from packattn.bench.contenders import FORMS, form_of, is_ours
from packattn.bench.timer import Timing

LEGEND = """\
Times are medians in ms, with half the interquartile range. `eager` is forward plus backward in a
loop, with the host's time. The rates are for forward plus backward, and count visible pairs only.
`relative` is the time over that of packattn's fastest backend."""
TREE_LEGEND = """\
On trees, the rates count a shared token once, for every contender. A `-repeated` one runs each path
as a document. A `-gathered` one copies the K and V of each segment's path, in the timed call."""
_CASE_HEADER = "model", "workload", "tokens", "heads", "head dim"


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


def has_trees(case: dict[str, Any]) -> bool:
    return "segments" in case


def _is_our_own_form(name: str) -> bool:
    """Repeating or gathering is a rival to packattn's way with trees, even on its own kernels."""
    return is_ours(name) and not form_of(name)


def _pack_of(case: dict[str, Any]) -> str:
    def counted(key: str, noun: str) -> str:
        return f"{case[key]:,} {noun}{'s' * (case[key] > 1)}"

    if not has_trees(case):
        return f"{counted('documents', 'document')} of up to {case['longest']:,}"
    return (
        f"{counted('documents', 'tree')}, {counted('paths', 'path')} of up to {case['longest']:,}, "
        f"{case['repeated_tokens']:,} tokens if repeated"
    )


def case_table(case: dict[str, Any]) -> str:
    title = f"{case['workload']}: {shape_of(case)}; {_pack_of(case)}"
    rows = timed(case)
    if not rows:
        return f"{title}\nNo contender ran."
    best = min(
        (row["seconds"] for name, row in rows.items() if _is_our_own_form(name)), default=None
    )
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
    ours, peer = _fastest(case, _is_our_own_form), _fastest(case, lambda name: not is_ours(name))
    return None if ours is None or peer is None else (ours, peer, _speed_up(case, ours, peer))


def summary(cases: Iterable[dict[str, Any]]) -> str:
    rows = [[*_CASE_HEADER, "packattn's fastest", "fastest peer", "speed-up"]]
    for case in cases:
        if found := against_fastest_peer(case):
            rows.append([*_case_cells(case), *found[:2], f"{found[2]:.2f}"])
    return _summary_table(rows)


def tree_summary(cases: Iterable[dict[str, Any]]) -> str:
    """packattn's one pass against the fastest of each other way to run a tree, on any kernel."""
    rows = [[*_CASE_HEADER, "packattn's fastest", *FORMS, "masked"]]
    for case in filter(has_trees, cases):
        ours = _fastest(case, _is_our_own_form)
        rivals = [_fastest(case, partial(_is_rival, form=form)) for form in (*FORMS, None)]
        if ours and any(rivals):
            cells = (f"{_speed_up(case, ours, rival):.2f}" if rival else "-" for rival in rivals)
            rows.append([*_case_cells(case), ours, *cells])
    text = _summary_table(rows)
    return text and f"Speed-up over the fastest contender of each form:\n{text}"


def _is_rival(name: str, form: str | None) -> bool:
    return form_of(name) == form and not _is_our_own_form(name)


def _fastest(case: dict[str, Any], among: Callable[[str], bool]) -> str | None:
    rows = timed(case)
    return min(filter(among, rows), key=lambda name: rows[name]["seconds"], default=None)


def _speed_up(case: dict[str, Any], name: str, over: str) -> float:
    return float(case["contenders"][over]["seconds"] / case["contenders"][name]["seconds"])


def _case_cells(case: dict[str, Any]) -> list[str]:
    shape = f"{case['tokens']:,}", f"{case['heads']}/{case['kv_heads']}", str(case["head_size"])
    return [case.get("model", ""), case["workload"], *shape]


def _summary_table(rows: list[list[str]]) -> str:
    if len(rows) == 1:
        return ""
    if any(model for model, *_ in rows[1:]):
        return tables.aligned(rows, left=2)
    return tables.aligned([row[1:] for row in rows])
