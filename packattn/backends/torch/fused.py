"""A plain document on a CPU, by the fused kernel behind torch's own SDPA."""

import torch
from torch import Tensor

from packattn.backends.call import Call, SupportedOptions
from packattn.backends.protocol import Gradients
from packattn.backends.torch.document import Document
from packattn.torch_private import cpu_flash_backward, cpu_flash_forward

SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right",
    "deterministic",
)  # fmt: skip


def covers(call: Call, document: Document) -> bool:
    """Whether the kernel can run `document`: its only masks are none, and top-left causal."""
    queries, keys = len(document.queries), len(document.keys)
    sees_all_before = not 0 <= call.window_left < keys - 1
    sees_all_after = not 0 <= call.window_right < queries - 1
    return (
        call.q.is_cpu
        and sees_all_before
        and (sees_all_after or (call.window_right == 0 and queries == keys))
        and call.q.shape[-1] == call.v.shape[-1]
        and call.scale > 0  # the kernel masks with minus infinity and then scales
        and SUPPORTS.why_refused(call) is None
    )


def forward(call: Call, document: Document) -> tuple[Tensor, Tensor]:
    return cpu_flash_forward(*_inputs(document), 0.0, _is_causal(call, document), scale=call.scale)


def backward(call: Call, document: Document, out: Tensor, lse: Tensor, d_out: Tensor) -> Gradients:
    gradients = cpu_flash_backward(
        d_out, *_inputs(document), out, lse, 0.0, _is_causal(call, document), scale=call.scale
    )
    return Gradients(*gradients)


def _is_causal(call: Call, document: Document) -> bool:
    return call.window_right == 0 and len(document.queries) > 1


def _inputs(document: Document) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel hands each head to BLAS as a row-major matrix, and does not check that it is."""
    q, k, v = (
        x
        if x.stride(3) == 1 and x.stride(2) >= x.shape[3] and x.stride(2) < 2**24
        else x.clone(memory_format=torch.contiguous_format)
        for x in (document.q, document.k, document.v)
    )
    return q, k, v
