"""The host side of the Triton kernels: the results, the arguments and the launches of each pass.

A model's layers differ only in their addresses, so all the rest is worked out once, in `setup_for`.
Once a pass's kernels are compiled, they get addresses in place of tensors. For each tensor,
Triton's launcher would call `data_ptr` again and then ask the driver about the result.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from triton.runtime import driver

from packattn.backends import dropout, gpu
from packattn.backends.call import Call
from packattn.backends.protocol import Gradients
from packattn.backends.triton.grids import PassSetup, setup_for
from packattn.backends.triton.kernels import offsets as offsets_kernel
from packattn.backends.triton.kernels.records import ScoreParams, VarlenParams
from packattn.backends.triton.launcher import has_hooks
from packattn.backends.triton.tensors import aligned, readable, unpadded

_record = tuple.__new__  # makes a NamedTuple in half the time that its constructor takes
_OTHERS_OFF = ScoreParams(scale=None)[2:]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    device = q.device
    setup = _setup(call, device)
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if setup is None or (at_q | at_k | at_v) % 16:
        out, lse = forward(_readable(call))
        return unpadded(out, v.shape[-1]), lse

    out_shape, lse_shape = setup.result_shapes
    out, lse = q.new_empty(*out_shape), q.new_empty(*lse_shape, dtype=torch.float32)
    varlen, scoring = _varlen_params(call), _score_params(call)
    key = _specialisation_key(setup, device, varlen, scoring, None)
    arguments: tuple[object, ...] = q, k, v, out, lse, varlen, scoring
    if setup.grids[-1].kernel.takes_addresses(key):
        arguments = at_q, at_k, at_v, out.data_ptr(), lse.data_ptr(), _addresses(varlen), scoring
    stream = key and driver.active.get_current_stream(device.index)
    with gpu.driver.select(device):
        for kernel, programs, rest in setup.grids:
            kernel.launch(programs, key, stream, arguments + rest)
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v = call.q, call.k, call.v
    device = q.device
    setup = _setup(call, device, d_out.stride())
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    at_out, at_d_out = out.data_ptr(), d_out.data_ptr()
    if setup is None or (at_q | at_k | at_v | at_out | at_d_out) % 16:
        group = q.shape[-2] // k.shape[-2]
        out, d_out = (readable(x, group, call.tree is not None) for x in (out, d_out))
        found = backward(_readable(call), out, lse, d_out, d_lse)
        dq, dk, dv = (unpadded(dx, x.shape[-1]) for dx, x in zip(found[:3], call[:3], strict=True))
        return Gradients(dq, dk, dv, found.sinks)

    q_shape, k_shape, v_shape = setup.result_shapes
    dq, dk, dv = q.new_empty(*q_shape), q.new_empty(*k_shape), q.new_empty(*v_shape)
    dsinks = None if call.sinks is None else torch.empty_like(lse)
    varlen, scoring = _varlen_params(call), _score_params(call)
    lse, d_lse, workspace = aligned(lse), aligned(d_lse), lse.new_empty(setup.workspace_size)
    key = _specialisation_key(setup, device, varlen, scoring, d_lse)
    for_delta: tuple[object, ...]
    arguments: tuple[object, ...]
    if setup.grids[-1].kernel.takes_addresses(key):
        for_delta = at_d_out, at_out, lse.data_ptr(), d_lse, workspace.data_ptr()
        results = dq.data_ptr(), dk.data_ptr(), dv.data_ptr()
        arguments = at_q, at_k, at_v, *for_delta, *results, dsinks, _addresses(varlen), scoring
    else:
        for_delta = d_out, out, lse, d_lse, workspace
        arguments = q, k, v, *for_delta, dq, dk, dv, dsinks, varlen, scoring
    assert setup.preprocess is not None
    stream = key and driver.active.get_current_stream(device.index)
    with gpu.driver.select(device):
        kernel, programs, rest = setup.preprocess
        kernel.launch(programs, key, stream, (*for_delta, arguments[-2], *rest))
        for kernel, programs, rest in setup.grids:
            kernel.launch(programs, key, stream, arguments + rest)
    return _record(Gradients, (dq, dk, dv, None if dsinks is None else dsinks.sum(1)))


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


def _setup(call: Call, device: torch.device, *d_out_strides: tuple[int, ...]) -> PassSetup | None:
    q, k, v, cu_seqlens_q = call[:4]
    return setup_for(
        gpu.driver.describe(device), q.dtype, q.shape, v.shape, cu_seqlens_q.numel() - 1,
        call.cu_seqlens_k is not None, call.tree is not None, call.window_left, call.window_right,
        q.stride(), k.stride(), v.stride(), *d_out_strides,
    )  # fmt: skip


def _readable(call: Call) -> Call:
    group, spans_rows = call.q.shape[-2] // call.k.shape[-2], call.tree is not None
    q, k, v = (
        readable(x, rows, spans_rows) for x, rows in zip(call[:3], (group, 1, 1), strict=True)
    )
    return call._replace(q=q, k=k, v=v)


def _specialisation_key(
    setup: PassSetup,
    device: torch.device,
    varlen: VarlenParams,
    scoring: ScoreParams,
    d_lse: Tensor | None,
) -> Hashable | None:
    """What Triton specialises on, given that every address and stride is a multiple of 16.

    That is which arguments are None, and the value of each integer in a record.
    tests/triton/test_specialisation.py compares this with Triton's own answer, for every option.
    """
    if not setup.has_key or has_hooks():
        return None
    return (
        device,
        d_lse is None,
        varlen.cu_seqlens_k is None,
        varlen.tree is None,
        scoring.softcap is None,
        scoring.sinks is None,
        scoring.alibi_stride,
        scoring.drop_below,
    )


def _varlen_params(call: Call) -> VarlenParams:
    cu_seqlens_q = aligned(call.cu_seqlens_q)
    seqused_q = cu_seqlens_q if call.seqused_q is None else aligned(call.seqused_q)
    if call.cu_seqlens_k is None:
        return _record(VarlenParams, (cu_seqlens_q, seqused_q, None, None, aligned(call.tree)))
    cu_seqlens_k = aligned(call.cu_seqlens_k)
    seqused_k = cu_seqlens_k if call.seqused_k is None else aligned(call.seqused_k)
    return VarlenParams(cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k, None)


def _addresses(varlen: VarlenParams) -> tuple[object, ...]:
    cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k, tree = varlen
    at = cu_seqlens_q.data_ptr()
    at_seqused = at if seqused_q is cu_seqlens_q else seqused_q.data_ptr()
    return at, at_seqused, cu_seqlens_k, seqused_k, tree


def _score_params(call: Call) -> ScoreParams:
    slopes, seed = call.alibi_slopes, call.dropout_seed
    if slopes is None and seed is None and call.sinks is None:  # the usual call, kept fast
        return _record(ScoreParams, (call.scale, call.softcap or None, *_OTHERS_OFF))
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
