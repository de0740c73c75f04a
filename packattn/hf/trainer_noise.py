"""NEFTune, whose noise falls with the length of the document, not of the row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class DocumentNoise:
    """`add` is a forward hook for the embeddings."""

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha
        self._lengths: Tensor | None = None  # for each token, that of its document

    def set_batch(self, batch: Mapping[str, Any]) -> None:
        ids, self._lengths = batch["input_ids"], None
        if "cu_seq_lens_q" in batch:  # a subclass's loader may give a row for each document
            lengths = batch["cu_seq_lens_q"].diff()
            self._lengths = lengths.repeat_interleave(lengths, output_size=ids.numel()).view_as(ids)

    def add(self, module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
        if not module.training:
            return output
        lengths = self._lengths
        if lengths is None or lengths.shape != output.shape[:-1]:
            lengths = torch.tensor(output.shape[1], device=output.device)
        bounds = self._alpha * (lengths[..., None].float() * output.shape[-1]).rsqrt()
        return output + torch.empty_like(output).uniform_(-1, 1) * bounds.to(output)
