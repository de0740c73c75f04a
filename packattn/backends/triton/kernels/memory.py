"""Addresses. A tile's origin is a 64-bit address, and its rows lie at 32-bit offsets from there."""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import Cursor, Span, Strided, Tile


@triton.jit
def open_input(x: Strided, span: Span, row_length: tl.tensor, head: tl.tensor) -> Cursor:
    PER_16_BYTES: tl.constexpr = 128 // x.data.dtype.element_ty.primitive_bitwidth
    row_stride = x.row_bytes // 16 * PER_16_BYTES
    token_stride = x.token_bytes // 16 * PER_16_BYTES
    head_stride = x.head_bytes // 16 * PER_16_BYTES
    offset = (span.start // row_length).to(tl.int64) * row_stride
    offset += (span.start % row_length).to(tl.int64) * token_stride
    return Cursor(x.data + offset + head.to(tl.int64) * head_stride, token_stride, head_stride)


@triton.jit
def open_contiguous(
    data: tl.tensor, span: Span, heads: tl.tensor, head: tl.tensor, DIM: tl.constexpr
) -> Cursor:
    """For `[tokens, heads, DIM]`."""
    return Cursor(data + (span.start.to(tl.int64) * heads + head) * DIM, heads * DIM, DIM)


@triton.jit
def open_statistic(data: tl.tensor, span: Span, tokens: tl.tensor, head: tl.tensor) -> Cursor:
    """For `[heads, tokens]`."""
    return Cursor(data + head.to(tl.int64) * tokens + span.start, 1, tokens)


@triton.jit
def row_addresses(cursor: Cursor, tile: Tile) -> tl.tensor:
    origin = cursor.origin + tl.cast(tile.first_token, tl.int64) * cursor.token_stride
    return origin + (tile.token * cursor.token_stride + tile.head * cursor.head_stride)


@triton.jit
def load_statistic(cursor: Cursor, tile: Tile) -> tl.tensor:
    return tl.load(row_addresses(cursor, tile), mask=tile.in_document, other=0.0)


@triton.jit
def store_statistic(cursor: Cursor, tile: Tile, values: tl.tensor) -> None:
    tl.store(row_addresses(cursor, tile), values, mask=tile.in_slot)
