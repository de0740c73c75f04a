"""Runs an evaluation batch as one row with no padding, and gives its outputs a row each again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.compat.padding import pad_input
from packattn.packing.examples import IGNORE

_PER_TOKEN = ("input_ids", "labels", "position_ids", "token_type_ids", "mm_token_type_ids")


def join_rows(batch: Mapping[str, Any]) -> dict[str, Any]:
    """From `ExampleReader.collate_padded`'s batch to `Collator`'s."""
    real = batch["attention_mask"].bool()
    batch = {"position_ids": real.cumsum(1) - 1, **batch}
    joined = {key: x[real][None] if key in _PER_TOKEN else x for key, x in batch.items()}
    del joined["attention_mask"]
    starts = (joined["position_ids"] == 0) | (real.cumsum(1) == 1)[real]
    joined["labels"] = joined["labels"].masked_fill(starts, IGNORE)
    offsets = F.pad(starts[0].nonzero()[:, 0], (0, 1), value=starts.shape[1]).int()
    longest = int(offsets.diff().max())
    joined |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}
    joined |= {"max_length_q": longest, "max_length_k": longest}
    return joined | {"seq_idx": starts.cumsum(1, dtype=torch.int32) - 1}


def split_rows(output: Any, real: Tensor) -> Any:
    """Whatever has a value for each token goes back to its place. Padding gets 0."""
    if isinstance(output, (tuple, list)):
        return type(output)(split_rows(part, real) for part in output)
    if not isinstance(output, Tensor):
        return output
    tokens = int(real.sum())
    is_flat = output.shape[:2] != (1, tokens)  # as a router's logits are
    if is_flat and (output.ndim < 2 or len(output) != tokens):
        return output
    values = output if is_flat else output[0]
    padded = pad_input(values, real.flatten().nonzero()[:, 0].to(values.device), *real.shape)
    return padded.flatten(0, 1) if is_flat else padded
