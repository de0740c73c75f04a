"""The host side of the Triton kernels: the arguments and the two launches of each pass."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from packattn.backends import dropout, gpu
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.triton.grids import PassSetup, setup_for
from packattn.backends.triton.kernels import offsets as offsets_kernel
from packattn.backends.triton.kernels.records import ScoreParams, VarlenParams
from packattn.backends.triton.tensors import InputBinder, aligned, padded, unpadded
from packattn.backends.triton.tiles import DELTA_COPIES


def forward(call: Call) -> tuple[Tensor, Tensor]:
    device = call.q.device
    setup = _setup(call, device, is_backward=False)
    q, k, v = map(InputBinder.bind, setup.binders, (call.q, call.k, call.v))
    out = q.data.new_empty(*setup.out_shape)
    lse = q.data.new_empty(*setup.lse_shape, dtype=torch.float32)
    varlen, scoring = _varlen_params(call), _score_params(call)
    arguments = (q, k, v, out, lse, varlen, scoring, *setup.sizes)
    row_bytes = q.row_bytes | k.row_bytes | v.row_bytes
    key = _specialisation_key(call, setup, device, scoring, row_bytes=row_bytes)
    with gpu.driver.select(device):
        for kernel, programs, _ in setup.grids:
            kernel.launch(programs, key, arguments)
    return unpadded(out, setup.head_dim_v), lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    device = call.q.device
    setup = _setup(call, device, is_backward=True)
    q, k, v, do = map(InputBinder.bind, setup.binders, (call.q, call.k, call.v, d_out))
    dq, dk, dv = (x.data.new_empty(x.data.shape) for x in (q, k, v))
    scratch = lse.new_empty(DELTA_COPIES * lse.numel() * 2)
    dsinks = None if call.sinks is None else torch.empty_like(lse)
    varlen, scoring = _varlen_params(call), _score_params(call)
    inputs = (q, k, v, do, padded(out), aligned(lse), aligned(d_lse))
    arguments = (*inputs, scratch, dq, dk, dv, dsinks, varlen, scoring)
    row_bytes = q.row_bytes | k.row_bytes | v.row_bytes | do.row_bytes
    key = _specialisation_key(
        call, setup, device, scoring, row_bytes=row_bytes, has_dlse=d_lse is not None
    )
    with gpu.driver.select(device):
        for kernel, programs, num_splits in setup.grids:
            kernel.launch(programs, key, (*arguments, num_splits, *setup.sizes))
    return Gradients(
        q=unpadded(dq, setup.head_dim),
        k=unpadded(dk, setup.head_dim),
        v=unpadded(dv, setup.head_dim_v),
        sinks=None if dsinks is None else dsinks.sum(1),
    )


def checked_offsets(
    cu_seqlens: Tensor, seqused: Tensor | None, tokens: int, row_length: int
) -> Tensor:
    count = cu_seqlens.shape[0]
    copy = cu_seqlens.new_empty(count, dtype=torch.int32)
    programs = -(-count // offsets_kernel.BLOCK.value)
    with gpu.driver.select(cu_seqlens.device):
        offsets_kernel.check_offsets[(programs,)](
            cu_seqlens,
            seqused,
            copy,
            stride=cu_seqlens.stride(0),
            count=count,
            tokens=tokens,
            row_length=max(row_length, 1),
            enable_fp_fusion=True,  # Triton 3.9 warns if this is not given
        )
    return copy


def _setup(call: Call, device: torch.device, *, is_backward: bool) -> PassSetup:
    q = call.q
    return setup_for(
        gpu.driver.describe(device),
        q.dtype,
        q.shape,
        call.k.shape,
        head_dim_v=call.v.shape[-1],
        num_segments=call.cu_seqlens_q.numel() - 1,
        is_cross=call.cu_seqlens_k is not None,
        window=(call.window_left, call.window_right),
        is_backward=is_backward,
    )


def _specialisation_key(
    call: Call,
    setup: PassSetup,
    device: torch.device,
    scoring: ScoreParams,
    *,
    row_bytes: int,
    has_dlse: bool = False,
) -> Hashable | None:
    """What Triton specialises on, given that every address and stride is a multiple of 16.

    That is which arguments are None, and the value of each integer in a record.
    tests/triton/test_specialisation.py compares this with Triton's own answer, for every option.
    """
    # A large stride changes its argument's type, and ROCm also looks at the size of each storage.
    if row_bytes >= 2**31 or not setup.on_nvidia:
        return None
    return (
        device,
        has_dlse,
        call.cu_seqlens_k is None,
        scoring.softcap is None,
        scoring.sinks is None,
        scoring.alibi_stride,
        scoring.drop_below,
    )


def _varlen_params(call: Call) -> VarlenParams:
    cu_seqlens_q = aligned(call.cu_seqlens_q)
    seqused_q = cu_seqlens_q if call.seqused_q is None else aligned(call.seqused_q)
    if call.cu_seqlens_k is None:
        return VarlenParams(cu_seqlens_q, seqused_q, None, None)
    cu_seqlens_k = aligned(call.cu_seqlens_k)
    seqused_k = cu_seqlens_k if call.seqused_k is None else aligned(call.seqused_k)
    return VarlenParams(cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k)


def _score_params(call: Call) -> ScoreParams:
    slopes, seed = call.alibi_slopes, call.dropout_seed
    if slopes is None and seed is None and call.sinks is None:  # the usual call, kept fast
        return ScoreParams(call.scale, call.softcap or None)
    return ScoreParams(
        scale=call.scale,
        softcap=call.softcap or None,
        alibi_slopes=aligned(slopes),
        alibi_stride=None if slopes is None else slopes.shape[1] if slopes.ndim == 2 else 0,
        sinks=aligned(call.sinks),
        dropout_seed=aligned(seed),
        drop_below=None if seed is None else dropout.drop_below(call.dropout_p),
        keep_gain=None if seed is None else dropout.keep_gain(call.dropout_p),
    )
