"""A document as text, with its targets marked."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from packattn.packing.files.batches import ShownDocument

OPEN, CLOSE = "«", "»"


def heading(document: ShownDocument, capacity: int) -> str:
    size = len(document.ids)
    over = f", over the capacity of {capacity:,}" if size > capacity else ""
    return (
        f"{document.where}: {size:,} tokens{over}; {document.targets.sum():,} {OPEN}targets{CLOSE}"
    )


def marked(document: ShownDocument, tokenizer: Any) -> str:
    """With no tokenizer, the ids."""
    ids, targets = document.ids.tolist(), document.targets
    bounds = [0, *(np.flatnonzero(np.diff(targets)) + 1).tolist(), len(ids)] if ids else []
    parts, before = [], ""
    for start, stop in itertools.pairwise(bounds):
        if tokenizer is None:
            part = " ".join(map(str, ids[start:stop]))
        else:  # from the start, since a token's spaces depend on the one before it
            text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
            whole = text.rstrip("\ufffd") if stop < len(ids) else text  # of a character's bytes
            part, before = whole[len(before) :], whole
        parts.append(f"{OPEN}{part}{CLOSE}" if targets[start] else part)
    return (" " if tokenizer is None else "").join(parts)
