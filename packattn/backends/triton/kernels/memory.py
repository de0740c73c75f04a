"""A tile's rows and their addresses: one 64-bit address for the tile, and 32-bit offsets from it.

A row statistic is a float32 for each query row, such as the LSE.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import ByteStrides, SegmentSpan, TensorView, TileRows


@triton.jit
def tile_rows(
    first_row: tl.tensor, span: SegmentSpan, BLOCK: tl.constexpr, GROUP: tl.constexpr
) -> TileRows:
    row = tl.arange(0, BLOCK)
    # If tiles hold whole tokens, each row's token and head are constants, hoisted out of the loop.
    packed_row = row if BLOCK % GROUP == 0 else row + first_row % GROUP
    return TileRows(
        group=GROUP,
        first_row=first_row,
        first_token=first_row // GROUP,
        last_token=tl.minimum((first_row + BLOCK - 1) // GROUP, span.seqlen - 1),
        token=packed_row // GROUP,
        head=packed_row % GROUP,
        in_document=row < span.seqlen * GROUP - first_row,
        in_segment=row < span.seqlen_padded * GROUP - first_row,
    )


@triton.jit
def view_input(
    data: tl.tensor, strides: ByteStrides, span: SegmentSpan, row_length: tl.tensor, head: tl.tensor
) -> TensorView:
    PER_16_BYTES: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
    row_stride = strides.row // 16 * PER_16_BYTES
    token_stride = strides.token // 16 * PER_16_BYTES
    head_stride = strides.head // 16 * PER_16_BYTES
    offset = (span.start // row_length).to(tl.int64) * row_stride
    offset += (span.start % row_length).to(tl.int64) * token_stride
    return TensorView(data + offset + head.to(tl.int64) * head_stride, token_stride, head_stride)


@triton.jit
def advance(view: TensorView, tokens: tl.tensor) -> TensorView:
    ptr = view.ptr + tokens.to(tl.int64) * view.token_stride
    return TensorView(ptr, view.token_stride, view.head_stride)


@triton.jit
def view_contiguous(
    data: tl.tensor, span: SegmentSpan, heads: tl.tensor, head: tl.tensor, HEAD_DIM: tl.constexpr
) -> TensorView:
    """For `[tokens, heads, HEAD_DIM]`."""
    ptr = data + (span.start.to(tl.int64) * heads + head) * HEAD_DIM
    return TensorView(ptr, heads * HEAD_DIM, HEAD_DIM)


@triton.jit
def view_row_stats(
    data: tl.tensor, span: SegmentSpan, total_q: tl.tensor, head: tl.tensor
) -> TensorView:
    """For `[heads, total_q]`."""
    return TensorView(data + head.to(tl.int64) * total_q + span.start, 1, total_q)


@triton.jit
def row_ptrs(view: TensorView, rows: TileRows) -> tl.tensor:
    tile_ptr = view.ptr + tl.cast(rows.first_token, tl.int64) * view.token_stride
    return tile_ptr + (rows.token * view.token_stride + rows.head * view.head_stride)


@triton.jit
def load_row_stats(view: TensorView, rows: TileRows) -> tl.tensor:
    return tl.load(row_ptrs(view, rows), mask=rows.in_document, other=0.0)


@triton.jit
def store_row_stats(view: TensorView, rows: TileRows, values: tl.tensor) -> None:
    tl.store(row_ptrs(view, rows), values, mask=rows.in_segment)
