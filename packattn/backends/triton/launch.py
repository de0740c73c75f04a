"""The host side of the Triton kernels: the arguments and the two launches of each pass."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from packattn.backends import dropout, gpu
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.triton.grids import Grids, grids_for
from packattn.backends.triton.kernels import offsets as offsets_kernel
from packattn.backends.triton.kernels.records import Scoring, Slots
from packattn.backends.triton.tensors import aligned, strided, trimmed, whole
from packattn.backends.triton.tiles import DELTA_COPIES


def forward(call: Call) -> tuple[Tensor, Tensor]:
    device = call.q.device
    grids = _grids_of(call, device, False)
    q, k, v = strided(call.q, grids.group), strided(call.k, 1), strided(call.v, 1)
    out = q.data.new_empty(*grids.out_shape)
    lse = q.data.new_empty(*grids.lse_shape, dtype=torch.float32)
    slots, scoring = _slots(call), _scoring(call)
    arguments = (q, k, v, out, lse, slots, scoring, *grids.pack)
    form = _form(grids, device, scoring, q.row_bytes | k.row_bytes | v.row_bytes)
    with gpu.driver.select(device):
        for kernel, programs, _ in grids.launches:
            kernel.launch(programs, form, arguments)
    return trimmed(out, grids.v_dim), lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    device = call.q.device
    grids = _grids_of(call, device, True)
    q, k, v = strided(call.q, grids.group), strided(call.k, 1), strided(call.v, 1)
    d_o = strided(d_out, grids.group)
    d_q, d_k, d_v = (x.data.new_empty(x.data.shape) for x in (q, k, v))
    scratch = lse.new_empty(DELTA_COPIES * lse.numel() * 2)
    d_sinks = None if call.sinks is None else torch.empty_like(lse)
    slots, scoring = _slots(call), _scoring(call)
    saved = whole(out), aligned(lse), aligned(d_lse)
    tensors = (q, k, v, d_o, *saved, scratch, d_q, d_k, d_v, d_sinks, slots, scoring)
    row_bytes = q.row_bytes | k.row_bytes | v.row_bytes | d_o.row_bytes
    form = _form(grids, device, scoring, row_bytes, d_lse is not None)
    with gpu.driver.select(device):
        for kernel, programs, parts in grids.launches:
            kernel.launch(programs, form, (*tensors, parts, *grids.pack))
    return Gradients(
        trimmed(d_q, grids.qk_dim),
        trimmed(d_k, grids.qk_dim),
        trimmed(d_v, grids.v_dim),
        None if d_sinks is None else d_sinks.sum(1),
    )


def checked_offsets(offsets: Tensor, used: Tensor | None, tokens: int, row_length: int) -> Tensor:
    count = offsets.shape[0]
    copy = offsets.new_empty(count, dtype=torch.int32)
    programs = -(-count // offsets_kernel.BLOCK.value)
    with gpu.driver.select(offsets.device):
        offsets_kernel.check_offsets[(programs,)](
            offsets,
            used,
            copy,
            offsets.stride(0),
            count,
            tokens,
            max(row_length, 1),
            enable_fp_fusion=True,  # Triton 3.9 warns if this is left unsaid
        )
    return copy


def _grids_of(call: Call, device: torch.device, is_backward: bool) -> Grids:
    q = call.q
    return grids_for(
        gpu.driver.describe(device), q.dtype, q.shape, call.k.shape, call.v.shape[-1],
        call.cu_seqlens_q.numel() - 1, call.cu_seqlens_k is not None, call.window_left,
        call.window_right, is_backward,
    )  # fmt: skip


def _form(
    grids: Grids, device: torch.device, scoring: Scoring, row_bytes: int, has_d_lse: bool = False
) -> Hashable | None:
    """What Triton specialises on, given that every address and stride is a multiple of 16."""
    # A large stride changes its argument's type, and ROCm also looks at the size of each storage.
    if row_bytes >= 2**31 or not grids.on_nvidia:
        return None
    options = scoring.softcap is None, scoring.slopes_stride, scoring.sinks is None
    return device, grids.cross, options, scoring.drop_below, has_d_lse


def _slots(call: Call) -> Slots:
    q_offsets = aligned(call.cu_seqlens_q)
    q_used = q_offsets if call.seqused_q is None else aligned(call.seqused_q)
    if call.cu_seqlens_k is None:
        return Slots(q_offsets, q_used, None, None)
    kv_offsets = aligned(call.cu_seqlens_k)
    kv_used = kv_offsets if call.seqused_k is None else aligned(call.seqused_k)
    return Slots(q_offsets, q_used, kv_offsets, kv_used)


def _scoring(call: Call) -> Scoring:
    slopes, seed = call.alibi_slopes, call.dropout_seed
    if slopes is None and seed is None and call.sinks is None:
        return Scoring(call.scale, call.softcap or None, None, None, None, None, None, None)
    return Scoring(
        call.scale,
        call.softcap or None,
        aligned(slopes),
        None if slopes is None else slopes.shape[1] if slopes.ndim == 2 else 0,
        aligned(call.sinks),
        aligned(seed),
        None if seed is None else dropout.drop_below(call.dropout_p),
        None if seed is None else dropout.keep_gain(call.dropout_p),
    )
