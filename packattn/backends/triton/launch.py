"""The host side of the Triton kernels: arguments, grids and the two launches of each pass."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backends import dropout, gpu
from packattn.backends.protocol import Call, Gradients, empty_results, token_count
from packattn.backends.triton.kernels import offsets as offsets_kernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import Pack, Scoring, Shape, Slots, Strided
from packattn.backends.triton.tiles import DELTA_COPIES, SHORT_LIMIT, Tiles, plan_for

# The interpreter has no GPU of its own, so it runs an A100's tiles.
_INTERPRETED = gpu.Gpu("Triton's interpreter", "sm_80", multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1
_MOST_ROWS = 128  # in any tile


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v = map(_whole_vectors, call[:3])
    out, lse = empty_results(q, v)
    pack, group = _pack(call), q.shape[-2] // k.shape[-2]
    inputs = _strided(q, group), _strided(k, 1), _strided(v, 1)
    arguments = (*inputs, out, lse, _slots(call), _scoring(call), *pack)
    target = gpu.driver.describe(q.device) or _INTERPRETED
    with gpu.driver.select(q.device):
        for shape, tiles in _classes(target.arch, q.dtype, group, q.shape[-1], v.shape[-1], False):
            programs = _tile_count(pack.q_tokens * group, pack, tiles) * pack.kv_heads
            _launch(attention_forward, programs, tiles, *arguments, shape)
    return _trimmed(out, call.v), lse


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v, out, d_out = map(_whole_vectors, (*call[:3], out, d_out))
    d_q, d_k, d_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    delta = lse.new_empty((DELTA_COPIES, *lse.shape))
    d_sinks = None if call.sinks is None else torch.empty_like(lse)
    pack, group = _pack(call), q.shape[-2] // k.shape[-2]
    inputs = _strided(q, group), _strided(k, 1), _strided(v, 1), _strided(d_out, group)
    saved = _aligned(out), _aligned(lse), None if d_lse is None else _aligned(d_lse)
    arguments = (*inputs, *saved, delta, d_q, d_k, d_v, d_sinks, _slots(call), _scoring(call))
    tokens = pack.q_tokens + (0 if call.kv_offsets is None else pack.kv_tokens)
    target = gpu.driver.describe(q.device) or _INTERPRETED
    with gpu.driver.select(q.device):
        for shape, tiles in _classes(target.arch, q.dtype, group, q.shape[-1], v.shape[-1], True):
            programs = _tile_count(tokens, pack, tiles) * pack.kv_heads
            # With few key heads and tokens, deal each tile's work out, to fill the GPU.
            parts = 1 if programs >= 4 * target.multiprocessors else 1 + group
            _launch(attention_backward, programs * parts, tiles, *arguments, parts, *pack, shape)
    return Gradients(
        _trimmed(d_q, call.q),
        _trimmed(d_k, call.k),
        _trimmed(d_v, call.v),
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


def compile_options(tiles: Tiles) -> dict[str, int]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}


def _launch(kernel: Any, programs: int, tiles: Tiles, *arguments: object) -> None:
    kernel[(programs,)](*arguments, **compile_options(tiles))


def _tile_count(rows: int, pack: Pack, tiles: Tiles) -> int:
    return int(rows // tiles.owned + pack.slots + 1)


@cache
def _classes(
    arch: str, dtype: torch.dtype, group: int, qk_dim: int, v_dim: int, is_backward: bool
) -> tuple[tuple[Shape, Tiles], ...]:
    """The short class, then the other. The backward relies on that order."""
    plan = plan_for(arch, dtype.itemsize, max(qk_dim, v_dim))
    both = (
        (plan.short_backward, plan.backward) if is_backward else (plan.short_forward, plan.forward)
    )
    recompute_limit = DELTA_COPIES * plan.backward.owned
    widest = max(16, 1 << (max(qk_dim, v_dim) - 1).bit_length())
    return tuple(
        (
            Shape(
                group, qk_dim, v_dim, tiles.owned, tiles.step, min(tiles.slab, widest),
                short, SHORT_LIMIT, recompute_limit,
            ),
            tiles,
        )
        for short, tiles in zip((True, False), both, strict=True)
    )  # fmt: skip


def _pack(call: Call) -> Pack:
    q, k = call.q, call.k
    return Pack(
        call.q_offsets.shape[0] - 1,
        k.shape[-2],
        token_count(q),
        q.shape[-3],
        token_count(k),
        k.shape[-3],
        _UNBOUNDED if call.window_left < 0 else call.window_left,
        _UNBOUNDED if call.window_right < 0 else call.window_right,
    )


def _slots(call: Call) -> Slots:
    q_used = call.q_offsets if call.q_used is None else call.q_used
    kv_used = call.kv_offsets if call.kv_used is None else call.kv_used
    return Slots(call.q_offsets, q_used, call.kv_offsets, kv_used)


def _scoring(call: Call) -> Scoring:
    slopes, seed = call.alibi_slopes, call.dropout_seed
    return Scoring(
        call.scale,
        call.softcap or None,
        slopes,
        None if slopes is None else slopes.shape[1] if slopes.ndim == 2 else 0,
        call.sinks,
        seed,
        None if seed is None else dropout.drop_below(call.dropout_p),
        None if seed is None else dropout.keep_gain(call.dropout_p),
    )


def _strided(x: Tensor, group: int) -> Strided:
    """`x` in place, or a copy if 16-byte loads at 32-bit offsets within a tile cannot reach it."""
    size = x.element_size()
    *outer, token, head, last = (
        stride * size if extent > 1 else 0
        for stride, extent in zip(x.stride(), x.shape, strict=True)
    )
    row = outer[0] if outer else 0
    if last != size or (x.data_ptr() | row | token | head) % 16:
        return _strided(x.clone(memory_format=torch.contiguous_format), group)
    if max(token * _MOST_ROWS, head * group) >= 2**30 and not x.is_contiguous():
        return _strided(x.contiguous(), group)
    return Strided(x, row, token, head)


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def _whole_vectors(x: Tensor) -> Tensor:
    """Pad the head size with zeros to a multiple of 16 bytes."""
    missing = -x.shape[-1] % (16 // x.element_size())
    return F.pad(x, (0, missing)).contiguous() if missing else x


def _trimmed(x: Tensor, like: Tensor) -> Tensor:
    dim = like.shape[-1]
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)
