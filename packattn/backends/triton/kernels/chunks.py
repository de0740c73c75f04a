"""Loads, stores and GEMMs of tiles that are held as tuples of head-dim chunks, `BLOCK_D` wide.

In a chain of GEMMs, Triton gives each warp its own rows only if the last result is no wider than it
is tall. Otherwise it splits the columns among warps, and the softmax has to reduce across them
through shared memory. Chunks keep every result narrow. They also spare head dims such as 96 and 192
from being padded to a power of two.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.memory import row_ptrs
from packattn.backends.triton.kernels.records import TensorView, TileRows


@triton.jit
def chunk_ptrs(
    view: TensorView,
    rows: TileRows,
    row_mask: tl.tensor,
    FIRST: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of the chunk that starts at column `FIRST`."""
    column = FIRST + tl.arange(0, BLOCK_D)[None, :]
    IS_WHOLE: tl.constexpr = FIRST + BLOCK_D <= HEAD_DIM
    mask = row_mask[:, None] if IS_WHOLE else row_mask[:, None] & (column < HEAD_DIM)
    return row_ptrs(view, rows)[:, None] + column, mask


@triton.jit
def load_tile(
    view: TensorView, rows: TileRows, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tuple:
    """Rows past the document's end load as zeros, so a neighbour's NaN cannot reach a GEMM."""
    chunks = ()  # type: tl.tuple
    for first in tl.static_range(0, HEAD_DIM, BLOCK_D):
        ptrs, mask = chunk_ptrs(view, rows, rows.in_document, first, HEAD_DIM, BLOCK_D)
        chunks += (tl.load(ptrs, mask=mask, other=0.0),)
    return chunks


@triton.jit
def store_tile(
    view: TensorView, rows: TileRows, chunks: tl.tuple, valid: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    """Store the `valid` rows, and exact zeros in the other rows that lie in the segment."""
    BLOCK_D: tl.constexpr = chunks[0].shape[1]
    for i in tl.static_range(len(chunks)):
        ptrs, mask = chunk_ptrs(view, rows, rows.in_segment, i * BLOCK_D, HEAD_DIM, BLOCK_D)
        values = tl.where(valid[:, None], chunks[i], 0.0)
        tl.store(ptrs, values.to(view.ptr.dtype.element_ty), mask=mask)


@triton.jit
def zero_tile(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    chunks = ()  # type: tl.tuple
    for _ in tl.static_range(0, HEAD_DIM, BLOCK_D):
        chunks += (tl.zeros([ROWS, BLOCK_D], tl.float32),)
    return chunks


@triton.jit
def scale_tile(chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in chunks]


@triton.jit
def add_tiles(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(len(a)):
        chunks += (a[i] + b[i],)
    return chunks


@triton.jit
def gemm_nt(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """`a @ b.T`. 16-bit operands use the tensor cores; float32 is not rounded to TF32."""
    acc = tl.dot(a[0], tl.trans(b[0]), input_precision="ieee")
    for i in tl.static_range(1, len(a)):
        acc = tl.dot(a[i], tl.trans(b[i]), acc, input_precision="ieee")
    return acc


@triton.jit
def gemm_accumulate(acc: tl.tuple, a: tl.tensor, b: tl.tuple) -> tl.tuple:
    """`acc + a @ b`, where `a` is P or dS, and is first rounded to the dtype of `b`."""
    a = a.to(b[0].dtype)
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(len(b)):
        chunks += (tl.dot(a, b[i], acc[i], input_precision="ieee"),)
    return chunks


@triton.jit
def rowwise_dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """`rowsum(a * b)` in float32, with the same bits in any kernel.

    `tl.sum` adds in an order that depends on the tile's layout. So it is given only pairs.
    """
    acc = tl.zeros(a[0].shape, tl.float32)
    for i in tl.static_range(len(a)):
        acc = tl.fma(a[i].to(tl.float32), b[i].to(tl.float32), acc)
    for _ in tl.static_range(8):  # a chunk has up to 256 columns
        if acc.shape[1] > 1:
            acc = tl.sum(tl.reshape(acc, [acc.shape[0], acc.shape[1] // 2, 2]), 2)
    return tl.reshape(acc, [acc.shape[0]])
