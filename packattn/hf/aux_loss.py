"""Keeps padding out of a mixture of experts' load-balancing loss. No host sync.

transformers takes that loss over the tokens that `attention_mask` marks, and over all if there is
no mask. So the model is given a mask, however the batch marked its padding.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.hf import outputs
from packattn.hf.batch import BatchDocuments
from packattn.packing.examples import IGNORE


def is_requested(model: Any, arguments: Mapping[str, Any]) -> bool:
    if (given := arguments.get("output_router_logits")) is not None:
        return bool(given)
    configs = model.config, model.config.get_text_config()
    return any(getattr(config, "output_router_logits", False) for config in configs)


def counted_tokens(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> Tensor:
    """The real tokens, as bool `[rows, length]`."""
    if documents.is_tree:
        warnings.warn(
            f"{type(model).__name__}'s load-balancing loss counts a shared prefix once, not once "
            "for each response. Repeat the prefix to count it for each",
            stacklevel=2,
        )
    real, positions = documents.real_tokens(*shape), arguments.get("position_ids")
    if positions is None or positions.ndim > 2 or not documents.packed:
        return real
    own = documents.position_ids(*shape)
    if arguments.get("layout") is None:
        real = real & ~_padding_that_ends_a_row(model, arguments, own)
    # Older TRL's offsets also make a row's padding a document, but its positions stay at 0.
    stalled = (positions.to(own.device) == 0) & (own > 0)
    return real.masked_fill(stalled | F.pad(stalled[:, 1:], (0, 1)), False)


def _padding_that_ends_a_row(model: Any, arguments: Mapping[str, Any], positions: Tensor) -> Tensor:
    """TRL's collator passes a row's padding off as one more document: one id, with no target."""
    length = positions.shape[1]
    last: Tensor = torch.arange(length, device=positions.device) >= length - 1 - positions[:, -1:]
    if (ids := arguments.get("input_ids")) is None:
        return torch.zeros_like(last)
    ids, labels = ids.to(last.device), arguments.get("labels")
    config = model.config.get_text_config()
    named = [getattr(config, f"{name}_token_id", None) for name in ("pad", "eos")]
    like_padding = torch.isin(ids, ids.new_tensor([x for x in named if isinstance(x, int)]))
    if isinstance(labels, Tensor) and labels.shape == ids.shape:  # the tokenizer may have the id
        like_padding = (like_padding | (positions[:, -1:] > 0)) & (labels.to(ids.device) == IGNORE)
    return last.logical_and((~last | (like_padding & (ids == ids[:, -1:]))).all(1, keepdim=True))


def warn_if_padding_counts(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """For a model that cannot be given a mask. This syncs."""
    if not is_requested(model, arguments):
        return
    counted = counted_tokens(model, arguments, documents, shape)
    mask = arguments.get("attention_mask")
    if not (counted if mask is None else mask.to(counted.device) == counted).all():
        warnings.warn(
            f"{type(model).__name__}'s load-balancing loss counts padding, because packattn cannot "
            "give it an attention_mask. Call model(...), whose forward must take one",
            stacklevel=2,
        )


def mask_for(counted: Tensor) -> Tensor:
    """The loss divides by the mask's sum, so a batch of padding alone is given ones."""
    return (counted | ~counted.any()).long()


def zero_if_empty(output: Any, counted: Tensor) -> Any:
    """A batch of padding alone has losses of 0. They stay in the graph, as DDP needs."""
    losses = {
        key: torch.where(counted.any().to(value.device), value, 0.0)
        for key, value in outputs.tensors(output).items()
        if value.ndim == 0
    }
    return outputs.replace(output, losses)
