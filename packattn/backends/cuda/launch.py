"""Turns tensors into the addresses and strides that the binding takes.

A copy made here is freed while its kernel may still run. That is safe, because torch's allocator
hands the memory only to later work on the same stream.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.cuda import extension
from packattn.backends.protocol import Call, Gradients, empty_results, token_count

# An address, then the bytes from one row, one token and one head to the next.
Strided = tuple[int, int, int, int]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    out, lse = empty_results(call.q, call.v)
    bound = _bind(call, copies)
    workspace = _workspace(out, bound.forward_workspace_bytes())
    bound.forward(out.data_ptr(), lse.data_ptr(), _address(workspace))
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    copies: list[Tensor] = []
    bound = _bind(call, copies)
    d_q, d_k, d_v = (x.new_empty(x.shape) for x in call[:3])
    workspace = _workspace(out, bound.workspace_bytes())
    if out.data_ptr() % 16:
        out = out.clone()
    bound.backward(
        _strided(d_out, copies), *map(_address, (out, lse, d_lse, d_q, d_k, d_v, workspace))
    )
    return Gradients(d_q, d_k, d_v)


def _bind(call: Call, copies: list[Tensor]) -> Any:
    q, k, v, offsets, used = call[:5]
    device = q.device
    target = gpu.driver.describe(device)
    assert target is not None
    row_length, heads, dim = q.shape[-3:]
    return extension.load().Call(
        (
            q.get_device(),
            target.capability,
            target.multiprocessors,
            target.shared_memory,
            gpu.driver.stream(device),
        ),
        q.dtype == torch.bfloat16,
        token_count(q),
        row_length,
        heads,
        k.shape[-2],
        dim,
        _strided(q, copies),
        _strided(k, copies),
        _strided(v, copies),
        offsets.data_ptr(),
        _address(used),
        offsets.shape[0] - 1,
        call.window_left,
        call.window_right,
        call.scale,
        call.deterministic,
    )


def _strided(x: Tensor, copies: list[Tensor]) -> Strided:
    """`x` where it lies, or, if the kernels cannot read it, a copy that `copies` keeps alive."""
    shape, strides, address = x.shape, x.stride(), x.data_ptr()
    # The stride of an axis of size 1 is never used, and torch leaves any number there.
    row = 2 * strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    token = 2 * strides[-3] if shape[-3] > 1 else 0
    head = 2 * strides[-2] if shape[-2] > 1 else 0
    aligned = strides[-1] == 1 and (address | row | token | head) % 16 == 0
    if aligned and (token | head) < 2**32 and not (0 in strides and _tma_refuses(x)):
        return address, row, token, head
    copies.append(x.clone(memory_format=torch.contiguous_format))
    return _strided(copies[-1], copies)


def _tma_refuses(x: Tensor) -> bool:
    """The driver's manual does not say that a tensor map may have a stride of 0."""
    target = gpu.driver.describe(x.device)
    is_expanded = any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True))
    return is_expanded and target is not None and target.capability == 90


def _workspace(beside: Tensor, size: int) -> Tensor | None:
    return beside.new_empty(size, dtype=torch.uint8) if size else None


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
