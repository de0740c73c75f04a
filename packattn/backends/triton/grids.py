"""The kernels and grid sizes for a call's shapes. They are cached, since layers share shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from packattn.backends import tuning
from packattn.backends.gpu import Gpu
from packattn.backends.triton.kernel import CachedKernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import KernelConfig, ProblemSizes
from packattn.backends.triton.tensors import InputBinder
from packattn.backends.triton.tiles import DELTA_COPIES, MAX_SHORT_SEQLEN, TileSet, default_tiles

# The interpreter has no GPU of its own, so it runs an A100's tiles.
_INTERPRETED = Gpu("Triton's interpreter", "sm_80", multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1
_tiles_on_trial: Mapping[int, TileSet] | None = None


class KernelGrid(NamedTuple):
    kernel: CachedKernel
    programs: int
    num_splits: int  # programs that share one block of the backward


class PassSetup(NamedTuple):
    """All that a forward or a backward pass can know from shapes alone."""

    grids: tuple[KernelGrid, ...]  # for short documents, then for long ones
    sizes: ProblemSizes
    binders: tuple[InputBinder, ...]  # for q, k, v and, in the backward, d_out
    head_dim: int
    head_dim_v: int
    out_shape: tuple[int, ...]  # with the head dim padded to a multiple of 16 bytes
    lse_shape: tuple[int, int]
    on_nvidia: bool


@lru_cache(maxsize=256)
def setup_for(
    gpu: Gpu | None,
    dtype: torch.dtype,
    q_shape: torch.Size,
    k_shape: torch.Size,
    *,
    head_dim_v: int,
    num_segments: int,
    is_cross: bool,
    window: tuple[int, int],
    is_backward: bool,
) -> PassSetup:
    *_, row_length_q, heads, head_dim = q_shape
    *_, row_length_k, kv_heads, _ = k_shape
    target, group = gpu or _INTERPRETED, heads // kv_heads
    total_q, total_k = math.prod(q_shape[:-2]), math.prod(k_shape[:-2])
    window_left, window_right = (_UNBOUNDED if side < 0 else side for side in window)
    padded_dim, padded_dim_v = (d + -d % (16 // dtype.itemsize) for d in (head_dim, head_dim_v))
    kernels = _kernels(
        target.arch,
        dtype,
        _tiles(gpu, dtype, padded_dim, padded_dim_v),
        group=group,
        head_dim=padded_dim,
        head_dim_v=padded_dim_v,
        is_backward=is_backward,
    )

    rows = total_q + is_cross * total_k if is_backward else total_q * group
    grids = []
    for kernel in kernels:
        programs = (rows // kernel.config.block_m + num_segments + 1) * kv_heads  # see scheduler.py
        # With few KV heads and tokens, the backward splits each block's work, to fill the GPU.
        num_splits = 1 + group if is_backward and programs < 4 * target.multiprocessors else 1
        grids.append(KernelGrid(kernel, programs * num_splits, num_splits))
    return PassSetup(
        grids=tuple(grids),
        sizes=ProblemSizes(
            num_segments=num_segments,
            kv_heads=kv_heads,
            total_q=total_q,
            row_length_q=row_length_q,
            total_k=total_k,
            row_length_k=row_length_k,
            window_left=window_left,
            window_right=window_right,
        ),
        binders=tuple(map(InputBinder, (group, 1, 1, group) if is_backward else (group, 1, 1))),
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        out_shape=(*q_shape[:-1], padded_dim_v),
        lse_shape=(heads, total_q),
        on_nvidia=gpu is not None and gpu.capability is not None,
    )


def use_tiles(tiles: Mapping[int, TileSet] | None) -> None:
    """Use these in place of the tuning file's, or with None go back to that file."""
    global _tiles_on_trial
    _tiles_on_trial = tiles
    setup_for.cache_clear()


def _tiles(gpu: Gpu | None, dtype: torch.dtype, head_dim: int, head_dim_v: int) -> TileSet:
    """Tuned tiles serve only the head dim and the element size that they were checked with."""
    if gpu is not None and dtype.itemsize == 2 and head_dim == head_dim_v:
        tuned = tuning.load(gpu).tiles if _tiles_on_trial is None else _tiles_on_trial
        if head_dim in tuned:
            return tuned[head_dim]
    arch = (gpu or _INTERPRETED).arch
    return default_tiles(arch, max(head_dim, head_dim_v), element_size=dtype.itemsize)


@cache
def _kernels(
    arch: str,
    dtype: torch.dtype,
    tiles: TileSet,
    *,
    group: int,
    head_dim: int,
    head_dim_v: int,
    is_backward: bool,
) -> list[CachedKernel]:
    """The short documents' kernel comes first: in the backward, it stores the long ones' delta.

    `arch` and `dtype` are here only as cache keys, since a `CachedKernel` keeps its compiled code.
    """
    if is_backward:
        function, short, long = attention_backward, tiles.short_backward, tiles.backward
    else:
        function, short, long = attention_forward, tiles.short_forward, tiles.forward
    max_block_d = max(16, 1 << (max(head_dim, head_dim_v) - 1).bit_length())
    kernels = []
    for is_short, tile in (True, short), (False, long):
        config = KernelConfig(
            group=group,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            block_m=tile.block_m,
            block_n=tile.block_n_dq or tile.block_n,
            block_m_dkv=tile.block_n,
            block_n_dkv=tile.block_m,
            block_d=min(tile.block_d, max_block_d),
            num_stages=tile.num_stages,
            is_short=is_short,
            max_short_seqlen=MAX_SHORT_SEQLEN,
            max_recompute_seqlen=DELTA_COPIES * long.block_m if is_backward else 0,
        )
        kernels.append(CachedKernel(function, config, tile))
    return kernels
