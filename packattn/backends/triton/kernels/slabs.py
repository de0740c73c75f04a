"""Tiles of q, k, v and their gradients, held as tuples of slabs: strips of `SHAPE.slab` columns.

Triton gives each warp its own rows of a chain of matmuls only if the last product is no wider than
it is tall. Otherwise it splits the columns, and the softmax has to cross warps through shared
memory. Slabs keep every product narrow. They also spare head sizes such as 96 and 192 from being
padded to a power of two.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.memory import row_addresses
from packattn.backends.triton.kernels.records import Cursor, Tile


@triton.jit
def slab_addresses(
    cursor: Cursor,
    tile: Tile,
    rows: tl.tensor,
    FIRST: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    mask = rows[:, None] if FIRST + WIDTH <= DIM else rows[:, None] & (column < DIM)
    return row_addresses(cursor, tile)[:, None] + column, mask


@triton.jit
def load_tile(cursor: Cursor, tile: Tile, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Rows past the document's end load as zeros, so a neighbour's NaN cannot reach a product."""
    slabs = ()  # type: tl.tuple
    for first in tl.static_range(0, DIM, WIDTH):
        addresses, mask = slab_addresses(cursor, tile, tile.in_document, first, DIM, WIDTH)
        slabs += (tl.load(addresses, mask=mask, other=0.0),)
    return slabs


@triton.jit
def store_tile(
    cursor: Cursor, tile: Tile, slabs: tl.tuple, live: tl.tensor, DIM: tl.constexpr
) -> None:
    """Store the `live` rows, and exact zeros in the slot's other rows."""
    WIDTH: tl.constexpr = slabs[0].shape[1]
    for i in tl.static_range(len(slabs)):
        addresses, mask = slab_addresses(cursor, tile, tile.in_slot, i * WIDTH, DIM, WIDTH)
        values = tl.where(live[:, None], slabs[i], 0.0)
        tl.store(addresses, values.to(cursor.origin.dtype.element_ty), mask=mask)


@triton.jit
def zero_tile(ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    slabs = ()  # type: tl.tuple
    for _ in tl.static_range(0, DIM, WIDTH):
        slabs += (tl.zeros([ROWS, WIDTH], tl.float32),)
    return slabs


@triton.jit
def scaled(slabs: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [slab * factor for slab in slabs]


@triton.jit
def all_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """`a @ b.T`. 16-bit operands take the tensor cores; float32 is not cut down to TF32."""
    total = tl.dot(a[0], tl.trans(b[0]), input_precision="ieee")
    for i in tl.static_range(1, len(a)):
        total = tl.dot(a[i], tl.trans(b[i]), total, input_precision="ieee")
    return total


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The diagonal of `a @ b.T`."""
    total = a[0].to(tl.float32) * b[0].to(tl.float32)
    for i in tl.static_range(1, len(a)):
        total += a[i].to(tl.float32) * b[i].to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def accumulate(totals: tl.tuple, weights: tl.tensor, b: tl.tuple) -> tl.tuple:
    """`totals + weights @ b`."""
    weights = weights.to(b[0].dtype)
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(b)):
        sums += (tl.dot(weights, b[i], totals[i], input_precision="ieee"),)
    return sums
