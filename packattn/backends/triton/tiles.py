"""The default tile sizes. `packattn tune` may save others.

Tile sizes decide the order of summation, and so a document's bits. They may depend on the GPU, the
dtype, the head dims and the document's own length, but never on the rest of the pack.
`bench/kernel_resources.py` prints the compiler's figures behind each row.
"""

from __future__ import annotations

from typing import NamedTuple

# Without GQA, documents of up to this many tokens have their own launch, with smaller tiles.
MAX_SHORT_SEQLEN = 64
# The interpreter has no GPU of its own, so it runs an A100's tiles.
INTERPRETED_ARCH = "sm_80"
HEAD_DIMS = (64, 128, 256)  # those that `packattn tune` searches


class TileConfig(NamedTuple):
    """The tile of one kernel. Tuning files store these fields in this order.

    A program holds `block_m` query rows, and loops over keys `block_n` at a time. The backward's
    dK/dV loop takes the transpose: it holds `block_m` keys, and loops over `block_n` query rows.
    """

    block_m: int
    block_n: int
    block_d: int  # columns in a head-dim chunk
    num_warps: int
    num_stages: int
    block_n_dq: int = 0  # if not 0, a wider block_n for the dQ loop, which has only one accumulator


class TileSet(NamedTuple):
    """The tiles of the four attention kernels. Tuning files store them under these names."""

    short_forward: TileConfig
    short_backward: TileConfig
    forward: TileConfig
    backward: TileConfig


# On NVIDIA, three stages keep loads a whole iteration ahead. With two, a load is issued at the
# bottom of a loop and awaited at its top.
#
# Triton gives each warp 16 rows of a tile, and warps beyond that repeat each other's work. So short
# documents get two warps, which also lets four times as many of their programs share an SM.
_SHORT = TileConfig(block_m=32, block_n=32, block_d=32, num_warps=2, num_stages=3)
_SHORT_64 = _SHORT, _SHORT
_SHORT_128 = _SHORT, TileConfig(32, 16, 32, 2, 3)
_SHORT_256 = TileConfig(32, 16, 32, 2, 3), TileConfig(16, 16, 64, 4, 3)


def _one_launch(forward: TileConfig, backward: TileConfig) -> TileSet:
    """Short documents have no launch of their own where it would have the same tiles."""
    return TileSet(forward, backward, forward, backward)


_FORWARD_512 = TileConfig(32, 16, 128, 4, 3)

# By the larger head dim, rounded up. Each block_n is the widest with no spill in a mainloop.
#
# At 256, dK and dV together would not fit the registers of warps that own 16 keys each, so each has
# a loop of its own. At 512 one alone would not fit, so the warps share rows and split the columns.
_MMA = {  # fits the 99 KB of sm_86, sm_89 and sm_120, so it also serves any GPU that is not listed
    64: TileSet(*_SHORT_64, TileConfig(64, 64, 64, 4, 3), TileConfig(64, 32, 64, 4, 3, 64)),
    128: TileSet(*_SHORT_128, TileConfig(64, 64, 64, 4, 3), TileConfig(64, 16, 64, 4, 3, 32)),
    256: TileSet(*_SHORT_256, TileConfig(64, 16, 64, 4, 3), TileConfig(64, 16, 64, 4, 3)),
    512: _one_launch(_FORWARD_512, TileConfig(16, 16, 128, 4, 3)),
}
_A100 = _MMA | {  # 163 KB
    256: _MMA[256]._replace(backward=TileConfig(128, 16, 128, 8, 3)),
    512: _one_launch(_FORWARD_512, TileConfig(32, 16, 128, 8, 3)),
}
_HOPPER = {  # wgmma reads operands from shared memory, which leaves registers for a wider block_n
    64: TileSet(*_SHORT_64, TileConfig(64, 64, 64, 4, 3), TileConfig(64, 32, 64, 4, 3, 64)),
    128: TileSet(*_SHORT_128, TileConfig(64, 64, 128, 4, 3), TileConfig(64, 32, 64, 4, 3)),
    256: TileSet(*_SHORT_256, TileConfig(128, 32, 256, 8, 3), TileConfig(128, 32, 128, 8, 3)),
    512: _one_launch(_FORWARD_512, TileConfig(32, 32, 128, 8, 3)),
}
_BLACKWELL = _HOPPER | {
    256: TileSet(*_SHORT_256, TileConfig(64, 32, 64, 4, 3), TileConfig(32, 32, 64, 8, 3))
}
_ROCM = {  # 64 KB of shared memory, and warps of 64 lanes
    64: TileSet(*_SHORT_64, TileConfig(64, 64, 64, 4, 2), TileConfig(64, 32, 64, 4, 2, 64)),
    128: TileSet(*_SHORT_128, TileConfig(64, 64, 64, 4, 2), TileConfig(64, 32, 64, 4, 2)),
    256: TileSet(*_SHORT_256, TileConfig(64, 32, 64, 4, 2), TileConfig(32, 16, 64, 4, 2)),
}
_NARROW = TileConfig(16, 16, 16, 4, 3)
_FLOAT32 = {  # no tensor cores, on any GPU
    64: TileSet(*[TileConfig(32, 32, 32, 4, 3)] * 4),
    128: TileSet(_NARROW, _NARROW, TileConfig(32, 32, 32, 8, 3), TileConfig(32, 16, 32, 8, 3)),
    # With three stages, the backward would exceed 99 KB.
    256: TileSet(*[TileConfig(16, 16, 16, 8, 3), TileConfig(16, 16, 16, 8, 2)] * 2),
}
_BY_ARCH = {"sm_80": _A100, "sm_90": _HOPPER, "sm_100": _BLACKWELL}


def _table(arch: str, element_size: int) -> dict[int, TileSet]:
    if element_size == 4:
        return _FLOAT32
    return _BY_ARCH.get(arch, _MMA) if arch.startswith("sm_") else _ROCM


def max_head_dim(arch: str, element_size: int) -> int:
    return max(_table(arch, element_size))


def default_tiles(arch: str, head_dim: int, *, element_size: int = 2) -> TileSet:
    table = _table(arch, element_size)
    tiles = table[min((dim for dim in table if dim >= head_dim), default=max(table))]
    if arch.startswith("sm_"):
        return tiles
    # With many head-dim chunks, ROCm's compiler does not finish. It prefetches into registers, so
    # two stages are already an iteration ahead.
    return TileSet(*(tile._replace(block_d=max(tile.block_d, 64), num_stages=2) for tile in tiles))


def alternatives(tile: TileConfig) -> list[TileConfig]:
    """What `packattn tune` tries in place of a default tile. Some may not fit the GPU."""
    neighbours = [
        tile._replace(block_m=2 * tile.block_m, num_warps=2 * tile.num_warps),
        tile._replace(block_n=2 * tile.block_n),
        tile._replace(block_n=tile.block_n // 2),
        tile._replace(block_m=tile.block_m // 2, num_warps=tile.num_warps // 2),
        tile._replace(num_stages=2 if tile.num_stages != 2 else 3),
    ]
    return [
        each
        for each in neighbours
        if 16 <= each.block_m <= 128 and 16 <= each.block_n <= 128 and 2 <= each.num_warps <= 8
    ]
