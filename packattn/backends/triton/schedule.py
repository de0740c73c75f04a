"""The numbers that steer the tile scheduler. `python -m bench.schedules` shows their effect."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from packattn.backends.gpu import Gpu
from packattn.backends.triton.kernels.records import BackwardSchedule, KernelConfig, ProblemSizes
from packattn.backends.triton.kernels.workspace import PRIVATE_COPIES
from packattn.backends.triton.tiles import MAX_SHORT_SEQLEN

# With a smaller group, a key tile costs little more than a query tile.
MIN_GROUP_TO_SPLIT = 3
# For the inputs that programs share. That is a third of an A100's or an H100's L2, which keeps two
# copies of a line, and must also pass the results through.
_CACHE_BYTES_PER_SM = 136 * 1024
# A document's programs must all start while the first of them computes its dQ.
_MAX_INLINE_TILES = 48


def forward(gpu: Gpu, dtype: torch.dtype, config: KernelConfig) -> int:
    """`cache_tiles`. Tiles share K and V, of which each has one row to a group of its own."""
    return _cache_tiles(gpu, dtype, config) * config.group


def backward(
    gpu: Gpu,
    dtype: torch.dtype,
    configs: Sequence[KernelConfig],
    sizes: ProblemSizes,
    has_tree: bool,
) -> list[BackwardSchedule]:
    """For each launch. Only the splits decide bits, and they depend on the head counts alone."""
    *short, config = configs
    cache_tiles = _cache_tiles(gpu, dtype, config)
    tiles = sizes.total_q * config.group // config.block_m * sizes.kv_heads
    inline_tiles = min(PRIVATE_COPIES.value, _MAX_INLINE_TILES / config.group)
    # A small pack stays in L2 from the preprocessing launch on, so that launch serves all of it.
    is_small = tiles <= 2 * cache_tiles
    max_inline_seqlen = 0 if is_small or has_tree else int(inline_tiles * config.block_n_dkv)
    if short:  # their delta is always inline, since other tiles would sum it in another order
        max_inline_seqlen = max(max_inline_seqlen, MAX_SHORT_SEQLEN)

    # Fewer KV heads leave fewer key tiles to fill the GPU, so they are cut finer.
    splits_documents = config.can_split and config.group >= MIN_GROUP_TO_SPLIT
    max_splits = min(config.group, -(-9 // sizes.kv_heads)) if splits_documents else 1
    min_split_rows = 16 * min(max(sizes.kv_heads, 4), 8) ** 2
    return [
        BackwardSchedule(_cache_tiles(gpu, dtype, x), max_inline_seqlen, max_splits, min_split_rows)
        for x in configs
    ]


def _cache_tiles(gpu: Gpu, dtype: torch.dtype, config: KernelConfig) -> int:
    tile_bytes = config.block_m * (config.head_dim + config.head_dim_v) * dtype.itemsize
    return gpu.multiprocessors * _CACHE_BYTES_PER_SM // tile_bytes
