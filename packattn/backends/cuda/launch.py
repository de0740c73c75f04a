"""Turns tensors into the addresses and strides that the binding takes.

A copy made here is freed while its kernel may still run. That is safe, because torch's allocator
hands the memory only to later work on the same stream.
"""

from __future__ import annotations

import math
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call
from packattn.backends.cuda import extension, support
from packattn.backends.protocol import Gradients, empty_results
from packattn.backends.strides import vector_strides

# An address, then the batch, token and head strides in bytes.
StridedArgument = tuple[int, int, int, int]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    out, lse = empty_results(call.q, call.v)
    bound, has_tma = _bind(call, copies)
    # Only the sm_90 forward has a workspace, for its tile scheduler.
    workspace = _workspace(out, bound.forward_workspace_bytes()) if has_tma else None
    bound.forward(out.data_ptr(), lse.data_ptr(), 0 if workspace is None else workspace.data_ptr())
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    copies: list[Tensor] = []
    bound, has_tma = _bind(call, copies)
    q, k, v = call.q, call.k, call.v
    d_q, d_k, d_v = q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)
    workspace = _workspace(out, bound.backward_workspace_bytes())
    if out.data_ptr() % 16:
        out = out.clone()
    bound.backward(
        d_out=_strided(d_out, q.shape, copies, has_tma),
        out=out.data_ptr(),
        lse=lse.data_ptr(),
        d_lse=_address(d_lse),
        d_q=d_q.data_ptr(),
        d_k=d_k.data_ptr(),
        d_v=d_v.data_ptr(),
        workspace=_address(workspace),
    )
    return Gradients(d_q, d_k, d_v)


def _bind(call: Call, copies: list[Tensor]) -> tuple[Any, bool]:
    """The extension's `CudaCall`, and whether its kernels load by TMA."""
    q, cu_seqlens = call.q, call.cu_seqlens_q
    device, q_shape, kv_shape = q.device, q.shape, call.k.shape  # each read builds an object
    setup, has_tma = _setup(
        extension.load(), gpu.driver.describe(device), device, q.dtype, q_shape, kv_shape[-2]
    )
    bound = setup.bind(
        stream=gpu.driver.stream(device),
        q=_strided(q, q_shape, copies, has_tma),
        k=_strided(call.k, kv_shape, copies, has_tma),
        v=_strided(call.v, kv_shape, copies, has_tma),
        num_segments=cu_seqlens.numel() - 1,
        cu_seqlens_q=cu_seqlens.data_ptr(),
        seqused_q=_address(call.seqused_q),
        scale=call.scale,
        window_left=call.window_left,
        window_right=call.window_right,
        deterministic=call.deterministic,
    )
    return bound, has_tma


@lru_cache(maxsize=256)
def _setup(
    module: ModuleType,
    target: gpu.Gpu,
    device: torch.device,
    dtype: torch.dtype,
    q_shape: torch.Size,
    kv_heads: int,
) -> tuple[Any, bool]:
    """The extension's `CudaSetup`, and whether its kernels load by TMA."""
    capability = support.kernel_capability(module, target.arch)
    *batch, row_length, heads, head_dim = q_shape
    setup = module.CudaSetup(
        device_index=-1 if device.index is None else device.index,
        capability=capability,
        multiprocessors=target.multiprocessors,
        shared_memory=target.shared_memory,
        is_bf16=dtype == torch.bfloat16,
        tokens=math.prod(batch) * row_length,
        row_length=row_length,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
    )
    return setup, capability == 90


def _strided(x: Tensor, shape: torch.Size, copies: list[Tensor], has_tma: bool) -> StridedArgument:
    """`x` in place or, if the kernels cannot read it there, a copy that `copies` keeps alive."""
    strides, address = _byte_strides(shape, x.stride(), has_tma), x.data_ptr()
    if strides is not None and address % 16 == 0:
        return address, strides[0], strides[1], strides[2]
    copies.append(x.clone(memory_format=torch.contiguous_format))
    return _strided(copies[-1], shape, copies, has_tma)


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


def _workspace(like: Tensor, size: int) -> Tensor | None:
    return like.new_empty(size, dtype=torch.uint8) if size else None


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
