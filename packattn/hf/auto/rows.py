"""The padded batch on the host. Reading it is a call's one host sync."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packattn.hf import batch
from packattn.hf.auto.fold import Array

TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
PER_TOKEN = "input_ids", "attention_mask", "position_ids", *TOKEN_TYPES


class PaddedRows(NamedTuple):
    real: Array  # bool [rows, length]
    inputs: dict[str, Array]  # those of `PER_TOKEN` that were given, each [rows, length]
    extras: dict[str, Array]

    @property
    def has_gaps(self) -> bool:
        """Whether padding lies between two real tokens of a row."""
        starts = np.diff(self.real.astype(np.int8), axis=1, prepend=0) > 0
        return bool((starts.sum(1) > 1).any())

    def hold_several_documents(self, at_any_jump: bool) -> bool:
        """Whether the mask has segment ids, or positions go back to 0 inside a row.

        `attn_implementation="packattn"` starts a document at any jump in them, and "sdpa" at none.
        """
        given = {k: x for k, x in self.inputs.items() if k in ("attention_mask", "position_ids")}
        if "position_ids" in given and not at_any_jump:
            later = self.real & (self.real.cumsum(1) > 1)
            if (given.pop("position_ids")[later] == 0).any():
                return True
        if "position_ids" not in given and (not given or given["attention_mask"].max() <= 1):
            return False
        tensors = {name: torch.tensor(x, device="cpu") for name, x in given.items()}
        return batch.shows_several_documents(tensors, self.real.shape[1])


def is_per_token(value: Any, shape: tuple[int, int]) -> bool:
    return isinstance(value, Tensor) and value.shape in (shape, (1, shape[1]), shape[1:])


def read(
    arguments: Mapping[str, Any], shape: tuple[int, int], extras: dict[str, Tensor]
) -> PaddedRows:
    """`extras` are other tensors of integers, which come along in the same transfer."""
    given = {
        name: arguments[name] for name in PER_TOKEN if is_per_token(arguments.get(name), shape)
    }
    if (mask := given.get("attention_mask")) is not None and mask.is_floating_point():
        given["attention_mask"] = mask != 0
    arrays = _to_host(given | extras)
    inputs = {name: np.broadcast_to(arrays.pop(name), shape) for name in given}
    real = np.ones(shape, bool) if mask is None else inputs["attention_mask"] != 0
    return PaddedRows(real, inputs, arrays)


def _to_host(tensors: dict[str, Tensor]) -> dict[str, Array]:
    if not tensors:
        return {}
    device = next(iter(tensors.values())).device
    parts = [x.to(device, torch.int64).flatten() for x in tensors.values()]
    parts = list(torch.cat(parts).cpu().split([len(part) for part in parts]))
    pairs = zip(tensors.items(), parts, strict=True)
    return {name: part.numpy().reshape(x.shape) for (name, x), part in pairs}


def to_device(values: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
