"""What packing saves on a corpus, as a stored report and in words."""

from __future__ import annotations

from typing import Any

import numpy as np

from packattn import tables
from packattn.packing.files.corpus import Corpus
from packattn.packing.packs import Packs
from packattn.packing.text.omissions import WARNINGS

REPORT_VERSION = 1
_PADDED_BATCH = 32
_TARGET_COUNTS = ("targets", "documents_with_no_target", "documents_truncated_to_no_target")


def make_report(corpus: Corpus, packs: Packs) -> dict[str, Any]:
    rows = np.random.default_rng(0).permutation(packs._pieces.lengths)
    firsts = np.arange(0, len(rows), _PADDED_BATCH)
    batched = int(np.maximum.reduceat(rows, firsts) @ np.diff(firsts, append=len(rows)))
    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        "capacity": packs.capacity,
        "documents": len(corpus.lengths),
        "empty_documents": int((corpus.lengths == 0).sum()),
        "tokens": packs.tokens + packs.lost_tokens,
        "median_length": int(np.median(corpus.lengths)),
        "max_length": int(corpus.lengths.max()),
        "padded_rows": len(rows),
        "padded_efficiency": packs.tokens / (len(rows) * packs.capacity),
        "batch_padded_efficiency": packs.tokens / batched if batched else 1.0,
        "packs": len(packs),
        "efficiency": packs.efficiency,
        "packing_factor": packs.packing_factor,
        "lower_bound": packs.lower_bound,
        "overlong_documents": packs.overlong_documents,
        "lost_documents": packs.lost_documents,
        "lost_tokens": packs.lost_tokens,
    }
    if corpus.has_tokens:
        report |= {key: corpus.counts[key] for key in _TARGET_COUNTS}
    report |= {key: corpus.counts[key] for key in WARNINGS if corpus.counts[key]}
    report["columns_left_out"] = sorted(corpus.unused)
    return report


def describe(report: dict[str, Any]) -> str:
    minimum = "so this is optimal" if report["packs"] == report["lower_bound"] else "proved"
    lines = {
        "Documents": "{documents:,}, of {tokens:,} tokens "
        "(median {median_length:,}, longest {max_length:,})",
        "Padded": f"{{padded_rows:,}} rows of {{capacity:,}}, "
        f"{1 - report['padded_efficiency']:.2%} padding "
        f"({1 - report['batch_padded_efficiency']:.2%} in random batches of {_PADDED_BATCH})",
        "Packed": f"{{packs:,}} packs of {{capacity:,}}, {1 - report['efficiency']:.2%} padding, "
        "{packing_factor:.2f} documents each",
        "Lower bound": f"{{lower_bound:,}} packs, {minimum}",
        "Overlong": "{overlong_documents:,} documents",
        "Lost": "{lost_documents:,} documents, {lost_tokens:,} tokens",
    }
    lines = {name: line.format(**report) for name, line in lines.items()}
    if "targets" in report:
        share = report["targets"] / max(report["tokens"] - report["lost_tokens"], 1)
        lines["Targets"] = f"{report['targets']:,} tokens, {share:.1%} of those packed"
    if report["empty_documents"]:
        lines["Empty"] = f"{report['empty_documents']:,} documents, which --out does not write"
    if report.get("documents_with_no_target") or report.get("documents_truncated_to_no_target"):
        lines["No target"] = (
            f"{report['documents_with_no_target']:,} documents as given, and "
            f"{report['documents_truncated_to_no_target']:,} more after truncation"
        )
    if report["columns_left_out"]:
        lines["Not used"] = ", ".join(report["columns_left_out"])
    return tables.aligned(list(lines.items()), left=2)
