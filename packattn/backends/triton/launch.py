"""The host side of the Triton kernels: arguments, grids and the two launches of each pass."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from packattn.backends import dropout, gpu
from packattn.backends.protocol import Call, Gradients, empty_results
from packattn.backends.triton.kernel import Kernel
from packattn.backends.triton.kernels import offsets as offsets_kernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import Pack, Scoring, Shape, Slots, Strided
from packattn.backends.triton.tensors import aligned, strided, trimmed, whole
from packattn.backends.triton.tiles import DELTA_COPIES, SHORT_LIMIT, plan_for

# The interpreter has no GPU of its own, so it runs an A100's tiles.
_INTERPRETED = gpu.Gpu("Triton's interpreter", "sm_80", multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1


def forward(call: Call) -> tuple[Tensor, Tensor]:
    device = call.q.device
    target = gpu.driver.describe(device) or _INTERPRETED
    pack, group = _pack(call)
    q, k, v = strided(call.q, group), strided(call.k, 1), strided(call.v, 1)
    out, lse = empty_results(q.data, v.data)
    slots, scoring = _slots(call), _scoring(call)
    arguments = (q, k, v, out, lse, slots, scoring, *pack)
    form = _form(target, device, slots, scoring, q.row_bytes | k.row_bytes | v.row_bytes)
    with gpu.driver.select(device):
        for kernel in _kernels(target.arch, group, q, v, False):
            tiles = pack.q_tokens * group // kernel.tiles.owned + pack.slots + 1
            kernel.launch(tiles * pack.kv_heads, form, arguments)
    return trimmed(out, call.v), lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    device = call.q.device
    target = gpu.driver.describe(device) or _INTERPRETED
    pack, group = _pack(call)
    q, k, v = strided(call.q, group), strided(call.k, 1), strided(call.v, 1)
    d_o = strided(d_out, group)
    d_q, d_k, d_v = (x.data.new_empty(x.data.shape) for x in (q, k, v))
    delta = lse.new_empty((DELTA_COPIES, *lse.shape))
    d_sinks = None if call.sinks is None else torch.empty_like(lse)
    slots, scoring = _slots(call), _scoring(call)
    saved = whole(out), aligned(lse), aligned(d_lse)
    tensors = (q, k, v, d_o, *saved, delta, d_q, d_k, d_v, d_sinks, slots, scoring)
    row_bytes = q.row_bytes | k.row_bytes | v.row_bytes | d_o.row_bytes
    form = _form(target, device, slots, scoring, row_bytes, d_lse is not None)
    tokens = pack.q_tokens + (0 if call.kv_offsets is None else pack.kv_tokens)
    with gpu.driver.select(device):
        for kernel in _kernels(target.arch, group, q, v, True):
            programs = (tokens // kernel.tiles.owned + pack.slots + 1) * pack.kv_heads
            # With few key heads and tokens, deal each tile's work out, to fill the GPU.
            parts = 1 if programs >= 4 * target.multiprocessors else 1 + group
            kernel.launch(programs * parts, form, (*tensors, parts, *pack))
    return Gradients(
        trimmed(d_q, call.q),
        trimmed(d_k, call.k),
        trimmed(d_v, call.v),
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


def _kernels(arch: str, group: int, q: Strided, v: Strided, is_backward: bool) -> list[Kernel]:
    return _classes(arch, q.data.dtype, group, q.data.shape[-1], v.data.shape[-1], is_backward)


@cache
def _classes(
    arch: str, dtype: torch.dtype, group: int, qk_dim: int, v_dim: int, is_backward: bool
) -> list[Kernel]:
    """The short class, then the other. The backward relies on that order."""
    plan = plan_for(arch, dtype.itemsize, max(qk_dim, v_dim), group)
    if is_backward:
        function, both = attention_backward, (plan.short_backward, plan.backward)
    else:
        function, both = attention_forward, (plan.short_forward, plan.forward)
    widest = max(16, 1 << (max(qk_dim, v_dim) - 1).bit_length())
    kernels = []
    for short, tiles in zip((True, False), both, strict=True):
        shape = Shape(
            group, qk_dim, v_dim, tiles.owned, tiles.step, min(tiles.slab, widest),
            short, SHORT_LIMIT, recompute_limit=DELTA_COPIES * plan.backward.owned,
        )  # fmt: skip
        kernels.append(Kernel(function, shape, tiles))
    return kernels


def _form(
    target: gpu.Gpu,
    device: torch.device,
    slots: Slots,
    scoring: Scoring,
    row_bytes: int,
    has_d_lse: bool = False,
) -> Hashable | None:
    """What Triton specialises on, given that every address and stride is a multiple of 16."""
    # A large stride changes its argument's type, and ROCm also looks at the size of each storage.
    if row_bytes >= 2**31 or target is _INTERPRETED or not target.arch.startswith("sm_"):
        return None
    return (
        device,
        slots.kv_offsets is None,
        scoring.softcap is None,
        scoring.slopes_stride,
        scoring.sinks is None,
        scoring.drop_below,
        has_d_lse,
    )


def _pack(call: Call) -> tuple[Pack, int]:
    """The counts, and the query heads to a key head."""
    q, k = call.q.shape, call.k.shape
    rows, kv_rows = (1, 1) if len(q) == 3 else (q[0], k[0])
    pack = Pack(
        call.q_offsets.shape[0] - 1,
        k[-2],
        rows * q[-3],
        q[-3],
        kv_rows * k[-3],
        k[-3],
        _UNBOUNDED if call.window_left < 0 else call.window_left,
        _UNBOUNDED if call.window_right < 0 else call.window_right,
    )
    return pack, q[-2] // k[-2]


def _slots(call: Call) -> Slots:
    q_offsets, kv_offsets = aligned(call.q_offsets), aligned(call.kv_offsets)
    q_used = q_offsets if call.q_used is None else aligned(call.q_used)
    kv_used = kv_offsets if call.kv_used is None else aligned(call.kv_used)
    return Slots(q_offsets, q_used, kv_offsets, kv_used)


def _scoring(call: Call) -> Scoring:
    slopes, seed = call.alibi_slopes, call.dropout_seed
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
