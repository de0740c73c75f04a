"""The `cuda` backend: hand-written kernels for the most common calls. See docs/cuda.md."""

from __future__ import annotations

import torch

from packattn.backends import gpu
from packattn.backends.call import Call, SupportedOptions
from packattn.backends.cuda import extension, support
from packattn.backends.cuda.launch import SCALAR_OPTIONS, backward, forward
from packattn.backends.cuda.probe import probe_tma

__all__ = ["SUPPORTS", "backward", "forward", "probe_tma", "why_refused", "why_unusable"]

SUPPORTS = SupportedOptions("seqused_q", "sinks", *SCALAR_OPTIONS)

_DTYPES = (torch.bfloat16, torch.float16)
_HEAD_DIMS = (64, 96, 128)
_LARGEST_SCALE = torch.finfo(torch.float32).max


def why_unusable(device: torch.device) -> str | None:
    target = gpu.driver.describe(device)
    if target is None:
        reason = f"it needs an NVIDIA GPU, and the tensors are on {device}"
        missing = extension.why_missing()
        return f"{reason}; also, {missing}" if missing else reason
    if (target.capability or 0) < 80:
        return f"it needs NVIDIA's sm_80 or later, and the {target.name} is {target.arch}"
    return extension.why_missing() or support.why_unsupported(extension.load(), target.arch)


def why_refused(call: Call) -> str | None:
    q = call.q
    head_dim = q.shape[-1]
    if q.dtype not in _DTYPES:
        return f"it takes bfloat16 and float16, and q is {str(q.dtype).removeprefix('torch.')}"
    if head_dim not in _HEAD_DIMS:
        return f"it takes head dims 64, 96 and 128, and this one is {head_dim}"
    if call.v.shape[-1] != head_dim:
        return f"it needs v to have the head dim of q, {head_dim}, and v has {call.v.shape[-1]}"
    if abs(call.scale) > _LARGEST_SCALE:
        return f"it holds scale in float32, and {call.scale} does not fit"
    if q.numel() // head_dim + call.cu_seqlens_q.numel() > extension.load().INDEX_LIMIT:
        return "it counts rows in 30 bits, and q has too many tokens for its heads"
    return None
