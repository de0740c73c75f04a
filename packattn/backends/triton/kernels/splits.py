"""Several programs can share a heavy tile of dK and dV, each summing over its own query rows.

A key tile sweeps up to `group * seqlen` rows. With few KV heads, that can outlast the rest of the
launch. So the rows are cut into equal splits, and each stores its float32 sum in the workspace. The
split that arrives last adds them all, in the order of their index, and so no program waits for
another. The cuts depend on the document and the head counts alone.

                 keys
                 1 . . . . .
                 1 1 . . . .      The index of the split, with two at the most.
         queries 1 1 1 . . .      The later key tiles are light enough as they are.
                 0 0 0 0 . .
                 0 0 0 0 0 .
                 0 0 0 0 0 0

In a tree the rows are those of the segment's subtree, and the table may call for more splits.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import add_tiles, load_tile, store_tile, zero_tile
from packattn.backends.triton.kernels.documents import clamp
from packattn.backends.triton.kernels.memory import tile_rows
from packattn.backends.triton.kernels.ranges import tile_q_range
from packattn.backends.triton.kernels.records import (
    BackwardSchedule,
    DkvSplit,
    DocumentInfo,
    KeyGradient,
    ProblemSizes,
    TensorView,
    TileRows,
    VarlenParams,
)
from packattn.backends.triton.kernels.trees import (
    load_subtree,
    subtree_q_range,
    subtree_seqlen,
    subtree_splits,
)


@triton.jit
def count_splits(
    doc: DocumentInfo,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    schedule: BackwardSchedule,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A document's key tiles, and the programs that each gets. It has that many tiles or more."""
    n_blocks = tl.cdiv(doc.k.seqlen, CONFIG.block_n_dkv)
    splits = 1
    if CONFIG.can_split:
        rows = doc.q.seqlen * CONFIG.group
        room = tl.cdiv(rows, CONFIG.block_m) // tl.maximum(n_blocks, 1)
        if varlen.tree is not None:
            rows = subtree_seqlen(doc, varlen, sizes) * CONFIG.group
        splits = clamp(tl.minimum(rows // schedule.min_split_rows, room), 1, schedule.max_splits)
        if varlen.tree is not None:
            splits = tl.maximum(splits, subtree_splits(doc, varlen, sizes, CONFIG.group))
    return n_blocks, splits


@triton.jit
def find_split(
    tile: tl.tensor,
    doc: DocumentInfo,
    n_blocks: tl.tensor,
    splits: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
) -> DkvSplit:
    """The share of dK and dV that goes with a tile of the scheduler.

    The document's first `splits` tiles take key tile 0, and so on. Key tiles of padding follow.
    """
    STEP: tl.constexpr = CONFIG.block_m_dkv
    is_padding = tile >= n_blocks * splits
    n_block = tl.where(is_padding, tile - n_blocks * (splits - 1), tile // splits)
    index = tl.where(is_padding, 0, tile % splits)
    first_key = n_block * CONFIG.block_n_dkv
    keys = tile_rows(first_key, doc.k, CONFIG.block_n_dkv, GROUP=1)
    if varlen.tree is None:
        start, stop = tile_q_range(keys, doc)
    else:
        doc = load_subtree(doc, varlen, sizes)
        start, stop = subtree_q_range(keys, doc, varlen)
    first_step = start * CONFIG.group // STEP
    steps = tl.where(start < stop, tl.cdiv(stop * CONFIG.group, STEP) - first_step, 0)
    count = 1
    if CONFIG.can_split:
        most_steps = tl.maximum(tl.cdiv(doc.q.seqlen * CONFIG.group, splits * STEP), 1)
        count = tl.maximum(tl.cdiv(steps, most_steps), 1)
        stop_step = first_step + steps - index * tl.cdiv(steps, count)
        first_step = tl.maximum(first_step, stop_step - tl.cdiv(steps, count))
        steps = stop_step - first_step
    count = tl.where(first_key < doc.k.seqlen_padded, count, 0)
    return DkvSplit(n_block, index, count, first_step * STEP, steps)


@triton.jit
def view_partials(gradient: KeyGradient, index: tl.tensor) -> TensorView:
    ptr = gradient.partials.ptr + index * gradient.split_stride
    return TensorView(ptr, gradient.partials.token_stride, 0)


@triton.jit
def store_split(
    gradient: KeyGradient,
    keys: TileRows,
    tile: tl.tuple,
    split: DkvSplit,
    HEAD_DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """A tile's only split stores the result itself."""
    valid = keys.in_document & (split.steps > 0)
    if CONFIG.can_split and split.count > 1:
        store_tile(view_partials(gradient, split.index), keys, tile, valid, HEAD_DIM)
    else:
        store_tile(gradient.result, keys, tile, valid, HEAD_DIM)


@triton.jit
def sum_splits(
    gradient: KeyGradient,
    keys: TileRows,
    split: DkvSplit,
    HEAD_DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    # No GEMM follows, so chunks can be wide. Fewer of them compile sooner.
    BLOCK_D: tl.constexpr = max(CONFIG.block_d, 128 if HEAD_DIM % 128 == 0 else 0)
    total = zero_tile(CONFIG.block_n_dkv, HEAD_DIM, BLOCK_D)
    for index in range(split.count):
        total = add_tiles(total, load_tile(view_partials(gradient, index), keys, HEAD_DIM, BLOCK_D))
    store_tile(gradient.result, keys, total, keys.in_document, HEAD_DIM)
