"""Turns tensors into the addresses and strides that the binding takes.

A model's layers differ only in their addresses, so all the rest is worked out once, in `_setup`.

A copy made here is freed while its kernel may still run. That is safe, because torch's allocator
hands the memory only to later work on the same stream.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call
from packattn.backends.cuda import extension, support
from packattn.backends.protocol import Gradients
from packattn.backends.strides import vector_strides

# The options that are numbers. Each is a keyword of the extension's `CudaSetup`.
SCALAR_OPTIONS = ("scale", "window_left", "window_right", "softcap", "deterministic")
_scalars_of = itemgetter(*map(Call._fields.index, SCALAR_OPTIONS))

_ByteStrides = tuple[int, int, int]  # of a batch row, a token and a head


class _Setup(NamedTuple):
    binding: Any  # the extension's `CudaSetup`
    device: torch.device
    has_tma: bool
    q_shape: tuple[int, ...]
    kv_shape: tuple[int, ...]
    lse_shape: tuple[int, int]
    forward_workspace_bytes: int
    backward_workspace_bytes: int


def forward(call: Call) -> tuple[Tensor, Tensor]:
    setup, inputs, call = _bind(call)
    q, size = call.q, setup.forward_workspace_bytes
    out = q.new_empty(*setup.q_shape)
    lse = q.new_empty(*setup.lse_shape, dtype=torch.float32)
    workspace = q.new_empty(size, dtype=torch.uint8) if size else None
    stream = gpu.driver.stream(setup.device)
    setup.binding.forward(stream, inputs, out.data_ptr(), lse.data_ptr(), _address(workspace))
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    setup, inputs, call = _bind(call)
    d_out, d_out_strides = _readable(d_out, setup.q_shape, setup.has_tma)
    if out.data_ptr() % 16:
        out = out.clone()
    d_q, d_k = torch.empty_like(out), out.new_empty(*setup.kv_shape)
    d_v, d_sinks = torch.empty_like(d_k), None if call.sinks is None else torch.empty_like(lse)
    workspace = out.new_empty(setup.backward_workspace_bytes, dtype=torch.uint8)
    setup.binding.backward(
        gpu.driver.stream(setup.device), inputs, d_out.data_ptr(), d_out_strides, out.data_ptr(),
        lse.data_ptr(), _address(d_lse), d_q.data_ptr(), d_k.data_ptr(), d_v.data_ptr(),
        _address(d_sinks), workspace.data_ptr(),
    )  # fmt: skip
    return Gradients(d_q, d_k, d_v, None if d_sinks is None else d_sinks.sum(1))


def _bind(call: Call) -> tuple[_Setup, tuple[int, ...], Call]:
    """The setup, the binding's `Inputs`, and a call that keeps alive any copy among them."""
    q, k, v, cu_seqlens, seqused = call[:5]
    module, device = extension.load(), q.device
    target = gpu.driver.describe(device)
    setup = _setup(
        module, target, device, q.dtype, q.shape, k.shape, q.stride(), k.stride(), v.stride(),
        cu_seqlens.numel() - 1, call.sinks is not None, _scalars_of(call),
    )  # fmt: skip
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if setup is not None and (at_q | at_k | at_v) % 16 == 0:
        others = cu_seqlens.data_ptr(), _address(seqused), _address(call.sinks)
        return setup, (at_q, at_k, at_v, *others), call
    _, has_tma = _gpu(module, target, device)
    q, k, v = (_readable(x, x.shape, has_tma)[0] for x in (q, k, v))
    return _bind(call._replace(q=q, k=k, v=v))


@lru_cache(maxsize=256)
def _setup(
    module: ModuleType,
    target: gpu.Gpu,
    device: torch.device,
    dtype: torch.dtype,
    q_shape: torch.Size,
    kv_shape: torch.Size,
    q_strides: tuple[int, ...],
    k_strides: tuple[int, ...],
    v_strides: tuple[int, ...],
    num_segments: int,
    has_sinks: bool,
    scalars: tuple[float, ...],
) -> _Setup | None:
    """None if the kernels cannot read an input with these strides."""
    cuda_gpu, has_tma = _gpu(module, target, device)
    strides = {
        "q_strides": _byte_strides(q_shape, q_strides, has_tma),
        "k_strides": _byte_strides(kv_shape, k_strides, has_tma),
        "v_strides": _byte_strides(kv_shape, v_strides, has_tma),
    }
    if None in strides.values():
        return None
    *batch, row_length, heads, head_dim = q_shape
    tokens = math.prod(batch) * row_length
    binding = module.CudaSetup(
        cuda_gpu,
        is_bf16=dtype == torch.bfloat16,
        tokens=tokens,
        row_length=row_length,
        heads=heads,
        kv_heads=kv_shape[-2],
        head_dim=head_dim,
        num_segments=num_segments,
        has_sinks=has_sinks,
        **strides,
        **dict(zip(SCALAR_OPTIONS, scalars, strict=True)),
    )
    return _Setup(
        binding,
        device,
        has_tma,
        q_shape=tuple(q_shape),
        kv_shape=tuple(kv_shape),
        lse_shape=(heads, tokens),
        forward_workspace_bytes=binding.forward_workspace_bytes(),
        backward_workspace_bytes=binding.backward_workspace_bytes(),
    )


@cache
def _gpu(module: ModuleType, target: gpu.Gpu, device: torch.device) -> tuple[Any, bool]:
    """The extension's `CudaGpu`, and whether its kernels load by TMA."""
    capability = support.kernel_capability(module, target.arch)
    cuda_gpu = module.CudaGpu(
        index=-1 if device.index is None else device.index,
        capability=capability,
        multiprocessors=target.multiprocessors,
        shared_memory=target.shared_memory,
    )
    return cuda_gpu, capability == 90


def _readable(x: Tensor, shape: tuple[int, ...], has_tma: bool) -> tuple[Tensor, _ByteStrides]:
    """`x` or, if the kernels cannot read it in place, a copy; and its strides."""
    strides = _byte_strides(shape, x.stride(), has_tma)
    if strides is None or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
        if (strides := _byte_strides(shape, x.stride(), has_tma)) is None:
            raise ValueError(f"a token of {shape[-2]} heads is too large for 32-bit strides")
    return x, strides


@lru_cache(maxsize=256)
def _byte_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], has_tma: bool
) -> _ByteStrides | None:
    # The driver's manual does not say that a tensor map may have a stride of 0.
    if has_tma and any(n > 1 and stride == 0 for n, stride in zip(shape, strides, strict=True)):
        return None
    if (found := vector_strides(shape, strides, element_size=2)) is None:
        return None
    _, token, head = found
    return found if (token | head) < 2**32 else None


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
