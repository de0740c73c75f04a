"""The `torch` backend: batches of like documents, by torch's own ops. It runs anything, anywhere.

It reads `cu_seqlens` on the host, so on a GPU it syncs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call, SupportedOptions
from packattn.backends.protocol import Gradients
from packattn.backends.torch import documents, trees

SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right", "softcap",
    "alibi_slopes", "sinks", "dropout_p", "dropout_seed", "deterministic", "tree",
)  # fmt: skip


def why_unusable(device: torch.device) -> str | None:
    return None


def why_refused(call: Call) -> str | None:
    return None


def forward(call: Call) -> tuple[Tensor, Tensor]:
    _refuse_capture(call.q.device)
    with torch.autocast(call.q.device.type, enabled=False):
        return (documents.forward if call.tree is None else trees.forward)(call)


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    _refuse_capture(call.q.device)
    run = documents.backward if call.tree is None else trees.backward
    with torch.autocast(call.q.device.type, enabled=False):
        return run(call, out, lse, d_out, d_lse)


def _refuse_capture(device: torch.device) -> None:
    if gpu.driver.is_capturing(device):
        raise RuntimeError(
            "the 'torch' backend reads cu_seqlens on the host, so it cannot be captured"
        )
