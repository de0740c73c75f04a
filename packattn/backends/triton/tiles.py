"""Which tiles a kernel gets. `packattn tune` may save others; nothing depends on the pack.

A document's bits follow from its tiles, so these may depend on the GPU, the dtype, the head dims
and the document's own length, and on nothing else. `bench/kernel_resources.py` prints the
compiler's figures behind each row.
"""

from __future__ import annotations

from typing import NamedTuple

# Documents of up to this many tokens form the short class, which has a launch of its own.
SHORT_LIMIT = 64
# Each key tile of a short document, which has 16 rows or more, has its own rowsum(dO * O).
DELTA_COPIES = SHORT_LIMIT // 16
HEAD_DIMS = (64, 128, 256)  # the rows of the table. Any other takes the next larger
MAX_HEAD_DIM = HEAD_DIMS[-1]


class Tiles(NamedTuple):
    owned: int  # rows that a program writes
    step: int  # rows that it reads on each turn of its inner loop
    slab: int  # columns in each strip of a tile
    warps: int
    stages: int  # of the pipeline that feeds that loop
    dq_step: int = 0  # the backward's loop for dQ holds one accumulator, so it can step wider


class Plan(NamedTuple):
    short_forward: Tiles
    short_backward: Tiles
    forward: Tiles
    backward: Tiles


# On NVIDIA, three stages keep loads a whole step ahead. With two, a load is issued at the bottom of
# a loop and awaited at its top.
#
# Triton gives each warp 16 rows of a tile, and warps beyond that repeat each other's work. So the
# short class has two warps, which also lets four times as many of its blocks share an SM.
_SHORT = Tiles(32, 32, 32, 2, 3)
_SHORT_64 = _SHORT, _SHORT
_SHORT_128 = _SHORT, Tiles(32, 16, 32, 2, 3)
_SHORT_256 = Tiles(32, 16, 32, 2, 3), Tiles(16, 16, 64, 4, 3)

# By the larger head dim, rounded up. Each step is the widest with no spill in an inner loop.
_MMA = {  # fits the 99 KB of sm_86, sm_89 and sm_120, so it also serves any GPU that is not listed
    64: Plan(*_SHORT_64, Tiles(64, 64, 64, 4, 3), Tiles(64, 32, 64, 4, 3, 64)),
    128: Plan(*_SHORT_128, Tiles(64, 64, 64, 4, 3), Tiles(64, 16, 64, 4, 3, 32)),
    256: Plan(*_SHORT_256, Tiles(64, 16, 64, 4, 3), Tiles(32, 16, 64, 4, 3)),
}
_HOPPER = {  # operands stay in shared memory, which leaves registers for wider steps
    64: Plan(*_SHORT_64, Tiles(64, 64, 64, 4, 3), Tiles(64, 32, 64, 4, 3, 64)),
    128: Plan(*_SHORT_128, Tiles(64, 64, 128, 4, 3), Tiles(64, 32, 64, 4, 3)),
    256: Plan(*_SHORT_256, Tiles(128, 32, 256, 8, 3), Tiles(32, 32, 64, 8, 3)),
}
_BLACKWELL = _HOPPER | {256: _HOPPER[256]._replace(forward=Tiles(64, 32, 64, 4, 3))}
_ROCM = {  # 64 KB, and warps of 64 lanes
    64: Plan(*_SHORT_64, Tiles(64, 64, 64, 4, 2), Tiles(64, 32, 64, 4, 2, 64)),
    128: Plan(*_SHORT_128, Tiles(64, 64, 64, 4, 2), Tiles(64, 32, 64, 4, 2)),
    256: Plan(*_SHORT_256, Tiles(64, 32, 64, 4, 2), Tiles(32, 16, 64, 4, 2)),
}
_NARROW = Tiles(16, 16, 16, 4, 3)
_FLOAT32 = {  # no tensor cores, on any GPU
    64: Plan(*[Tiles(32, 32, 32, 4, 3)] * 4),
    128: Plan(_NARROW, _NARROW, Tiles(32, 32, 32, 8, 3), Tiles(32, 16, 32, 8, 3)),
    256: Plan(*[Tiles(16, 16, 16, 8, 3), Tiles(16, 16, 16, 8, 2)] * 2),  # three would pass 99 KB
}
_BY_ARCH = {"sm_90": _HOPPER, "sm_100": _BLACKWELL}


def plan_for(arch: str, element_size: int, head_dim: int) -> Plan:
    on_nvidia = arch.startswith("sm_")
    table = _FLOAT32 if element_size == 4 else _BY_ARCH.get(arch, _MMA) if on_nvidia else _ROCM
    plan = table[min((dim for dim in table if dim >= head_dim), default=MAX_HEAD_DIM)]
    if on_nvidia:
        return plan
    # With many slabs, ROCm's compiler does not finish. It prefetches into registers, so two stages
    # are a step ahead there.
    return Plan(*(tiles._replace(slab=max(tiles.slab, 64), stages=2) for tiles in plan))


def alternatives(tiles: Tiles) -> list[Tiles]:
    """What `packattn tune` tries beside a row of the table. Some may not fit the GPU."""
    found = [
        tiles._replace(owned=2 * tiles.owned, warps=2 * tiles.warps),
        tiles._replace(step=2 * tiles.step),
        tiles._replace(step=tiles.step // 2),
        tiles._replace(owned=tiles.owned // 2, warps=tiles.warps // 2),
        tiles._replace(stages=2 if tiles.stages != 2 else 3),
    ]
    sensible = (t for t in found if 16 <= min(t[:2]) <= max(t[:2]) <= 128 and 2 <= t.warps <= 8)
    return list(sensible)
