"""Turns tensors into the addresses and strides that the binding takes.

A copy made here is freed while its kernel may still run. That is safe, because torch's allocator
hands the memory only to later work on the same stream.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call
from packattn.backends.cuda import extension, support
from packattn.backends.protocol import Gradients, empty_results
from packattn.backends.strides import vector_strides

# An address, then the bytes from one row, one token and one head to the next.
Strided = tuple[int, int, int, int]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    out, lse = empty_results(call.q, call.v)
    bound, _ = _bind(call, copies)
    workspace = _workspace(out, bound.forward_workspace_bytes())
    bound.forward(out.data_ptr(), lse.data_ptr(), _address(workspace))
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    copies: list[Tensor] = []
    bound, has_tma = _bind(call, copies)
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    workspace = _workspace(out, bound.workspace_bytes())
    if out.data_ptr() % 16:
        out = out.clone()
    bound.backward(
        _strided(d_out, copies, has_tma),
        *map(_address, (out, lse, d_lse, d_q, d_k, d_v, workspace)),
    )
    return Gradients(d_q, d_k, d_v)


def _bind(call: Call, copies: list[Tensor]) -> tuple[Any, bool]:
    """The extension's call, and whether its kernels read by TMA."""
    q, k, v, offsets, used = call.q, call.k, call.v, call.cu_seqlens_q, call.seqused_q
    device = q.device
    target = gpu.driver.describe(device)
    assert target is not None
    module = extension.load()
    capability = support.kernel_capability(module, target.arch)
    has_tma = capability == 90
    *rows, row_length, heads, dim = q.shape
    bound = module.Call(
        (
            q.get_device(),
            capability,
            target.multiprocessors,
            target.shared_memory,
            gpu.driver.stream(device),
        ),
        q.dtype == torch.bfloat16,
        rows[0] * row_length if rows else row_length,
        row_length,
        heads,
        k.shape[-2],
        dim,
        _strided(q, copies, has_tma),
        _strided(k, copies, has_tma),
        _strided(v, copies, has_tma),
        offsets.data_ptr(),
        _address(used),
        offsets.numel() - 1,
        call.window_left,
        call.window_right,
        call.scale,
        call.deterministic,
    )
    return bound, has_tma


def _strided(x: Tensor, copies: list[Tensor], has_tma: bool) -> Strided:
    """`x` where it lies, or, if the kernels cannot read it, a copy that `copies` keeps alive."""
    strides, address = _byte_strides(x.shape, x.stride(), has_tma), x.data_ptr()
    if strides is not None and address % 16 == 0:
        return address, *strides
    copies.append(x.clone(memory_format=torch.contiguous_format))
    return _strided(copies[-1], copies, has_tma)


@lru_cache(maxsize=256)
def _byte_strides(
    shape: torch.Size, strides: tuple[int, ...], has_tma: bool
) -> tuple[int, int, int] | None:
    # The driver's manual does not say that a tensor map may have a stride of 0.
    if has_tma and any(n > 1 and stride == 0 for n, stride in zip(shape, strides, strict=True)):
        return None
    if (found := vector_strides(shape, strides, element_size=2)) is None:
        return None
    _, token, head = found
    return found if (token | head) < 2**32 else None


def _workspace(beside: Tensor, size: int) -> Tensor | None:
    return beside.new_empty(size, dtype=torch.uint8) if size else None


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
