"""The launches for a call's shapes and strides. A model's layers share them, so they are cached."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from packattn.backends import tuning
from packattn.backends.gpu import Gpu
from packattn.backends.triton import schedule
from packattn.backends.triton.kernel import CachedKernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.delta import backward_preprocess
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import KernelConfig, ProblemSizes
from packattn.backends.triton.kernels.trees import split_factor
from packattn.backends.triton.kernels.workspace import counter_runs, workspace_size
from packattn.backends.triton.tensors import byte_strides
from packattn.backends.triton.tiles import (
    INTERPRETED_ARCH,
    MAX_SHORT_SEQLEN,
    TileConfig,
    TileSet,
    default_tiles,
)

_INTERPRETED = Gpu("Triton's interpreter", INTERPRETED_ARCH, multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1
_ACCUMULATOR_REGISTERS = 128  # of a thread's 255
_tiles_on_trial: Mapping[int, TileSet] | None = None


class KernelGrid(NamedTuple):
    kernel: CachedKernel
    programs: int
    arguments: tuple[object, ...]  # the last ones: strides, schedule, sizes and config


class PassSetup(NamedTuple):
    """All that a forward or a backward pass can know from shapes and strides alone."""

    grids: tuple[KernelGrid, ...]  # for short documents, if they have a launch, then for the rest
    has_key: bool  # whether a specialisation key covers all that Triton tells apart
    result_shapes: tuple[tuple[int, ...], ...]  # out and lse, or dq, dk and dv
    preprocess: KernelGrid | None = None
    workspace_size: int = 0


@lru_cache(maxsize=256)
def setup_for(
    gpu: Gpu | None,
    dtype: torch.dtype,
    q_shape: torch.Size,
    v_shape: torch.Size,
    num_segments: int,
    is_cross: bool,
    has_tree: bool,
    window_left: int,
    window_right: int,
    *strides: tuple[int, ...],
) -> PassSetup | None:
    """With `strides` of q, k and v, the forward. With those of d_out too, the backward.

    None if the kernels cannot read one of these in place.
    """
    *_, row_length_q, heads, head_dim = q_shape
    *_, row_length_k, kv_heads, head_dim_v = v_shape
    k_shape, out_shape = (*v_shape[:-1], head_dim), (*q_shape[:-1], head_dim_v)
    target, group, is_backward = gpu or _INTERPRETED, heads // kv_heads, len(strides) == 4
    inputs = zip(
        (q_shape, k_shape, v_shape, out_shape), strides, (group, 1, 1, group), strict=False
    )
    found = [
        byte_strides(shape, stride, dtype.itemsize, rows, spans_rows=has_tree)
        for shape, stride, rows in inputs
    ]
    if len(readable := [each for each in found if each is not None]) < len(found):
        return None
    # A large stride changes its argument's type, and ROCm also looks at the size of each storage.
    has_key = gpu is not None and gpu.capability is not None
    has_key &= all(each.row < 2**31 for each in readable)

    sizes = ProblemSizes(
        num_segments=num_segments,
        kv_heads=kv_heads,
        total_q=math.prod(q_shape[:-2]),
        row_length_q=row_length_q,
        total_k=math.prod(v_shape[:-2]),
        row_length_k=row_length_k,
        window_left=_UNBOUNDED if window_left < 0 else window_left,
        window_right=_UNBOUNDED if window_right < 0 else window_right,
    )
    rows = sizes.total_q * group
    if is_backward and (is_cross or has_tree):
        rows += sizes.total_k * (split_factor.fn(kv_heads, group) if has_tree else 1)

    def grid(kernel: CachedKernel, *parameters: int) -> KernelGrid:
        slots = rows // kernel.config.block_m + num_segments + 1  # see kernels/scheduler.py
        return KernelGrid(kernel, slots * kv_heads, (*readable, *parameters, *sizes, kernel.config))

    tiles = _tiles(gpu, dtype, head_dim, head_dim_v)
    kernels = _kernels(
        target.arch, dtype, tiles, group, head_dim, head_dim_v, is_backward, has_tree
    )
    if not is_backward:
        grids = (grid(x, schedule.forward(target, dtype, x.config)) for x in kernels)
        return PassSetup(tuple(grids), has_key, (out_shape, (heads, sizes.total_q)))

    preprocess, *kernels = kernels
    plans = schedule.backward(target, dtype, [x.config for x in kernels], sizes, has_tree)
    return PassSetup(
        tuple(grid(kernel, *plan) for kernel, plan in zip(kernels, plans, strict=True)),
        has_key,
        (tuple(q_shape), k_shape, tuple(v_shape)),
        KernelGrid(
            preprocess,
            counter_runs(sizes) * kv_heads,
            (readable[-1], plans[-1].max_inline_seqlen, *sizes, preprocess.config),
        ),
        workspace_size(preprocess.config, sizes, plans[-1].max_splits, has_tree),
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
    group: int,
    head_dim: int,
    head_dim_v: int,
    is_backward: bool,
    has_tree: bool,
) -> list[CachedKernel]:
    """A pass's kernels, in the order of their launches.

    `dtype` is here only as a cache key, since a `CachedKernel` keeps its compiled code.
    """
    if is_backward:
        function, short, long = attention_backward, tiles.short_backward, tiles.backward
    else:
        function, short, long = attention_forward, tiles.short_forward, tiles.forward
    max_block_d = max(16, 1 << (max(head_dim, head_dim_v) - 1).bit_length())
    on_nvidia = arch.startswith("sm_")
    # Not on ROCm, where a barrier need not wait for the stores that a signal would release.
    can_signal = is_backward and on_nvidia

    def config_for(tile: TileConfig) -> KernelConfig:
        dkv_registers = tile.block_m * (head_dim + head_dim_v) // (32 * tile.num_warps)
        return KernelConfig(
            group=group,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            block_m=tile.block_m,
            block_n=tile.block_n_dq or tile.block_n,
            block_m_dkv=tile.block_n,
            block_n_dkv=tile.block_m,
            block_d=min(tile.block_d, max_block_d),
            num_stages=tile.num_stages,
            on_nvidia=on_nvidia,
            can_signal=can_signal,
            can_split=can_signal and (has_tree or group >= schedule.MIN_GROUP_TO_SPLIT),
            separate_dk_dv=is_backward and dkv_registers > _ACCUMULATOR_REGISTERS,
        )

    config = config_for(long)
    kernels = [CachedKernel(backward_preprocess, config, long)] * is_backward
    # With GQA, a short document's heads fill the larger tile. A short segment has a long path.
    if group == 1 and short != long and not has_tree:
        short_config = replace(config_for(short), max_seqlen=MAX_SHORT_SEQLEN)
        kernels.append(CachedKernel(function, short_config, short))
        config = replace(config, min_seqlen=MAX_SHORT_SEQLEN + 1)
    return [*kernels, CachedKernel(function, config, long)]
