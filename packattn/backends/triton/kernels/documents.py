"""Where a segment's queries and keys lie, read from `cu_seqlens` and `seqused`.

The padding after the last offset counts as one more segment. These functions take one segment, or
a vector of them.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import (
    DocumentInfo,
    ProblemSizes,
    SegmentSpan,
    VarlenParams,
)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def load_span(
    cu_seqlens: tl.tensor,
    seqused: tl.tensor,
    segment: tl.tensor,
    num_segments: tl.tensor,
    total: tl.tensor,
    row_length: tl.tensor,
) -> SegmentSpan:
    """Even with bad offsets, the span stays in the tensor and its document in one batch row."""
    is_tail = segment == num_segments
    start = clamp(tl.load(cu_seqlens + segment), 0, total)
    stop = clamp(tl.load(cu_seqlens + segment + 1, mask=~is_tail, other=total), start, total)
    seqlen_padded = stop - start
    seqlen = tl.where(is_tail, 0, tl.minimum(seqlen_padded, row_length - start % row_length))
    num_seqused = tl.where(seqused.to(tl.int64) != cu_seqlens.to(tl.int64), num_segments, 0)
    seqlen = clamp(tl.load(seqused + segment, mask=segment < num_seqused, other=seqlen), 0, seqlen)
    return SegmentSpan(start, seqlen, seqlen_padded)


@triton.jit
def load_document(segment: tl.tensor, varlen: VarlenParams, sizes: ProblemSizes) -> DocumentInfo:
    q = load_span(
        varlen.cu_seqlens_q, varlen.seqused_q, segment,
        num_segments=sizes.num_segments, total=sizes.total_q, row_length=sizes.row_length_q,
    )  # fmt: skip
    if varlen.cu_seqlens_k is None:
        k = q
    else:
        k = load_span(
            varlen.cu_seqlens_k, varlen.seqused_k, segment,
            num_segments=sizes.num_segments, total=sizes.total_k, row_length=sizes.row_length_k,
        )  # fmt: skip
    window_left = tl.minimum(sizes.window_left, k.seqlen)
    window_right = tl.minimum(sizes.window_right, q.seqlen)
    diagonal = k.seqlen - q.seqlen  # the mask is aligned to the bottom right
    return DocumentInfo(segment, q, k, diagonal, window_left, window_right, dropout_key=0)


@triton.jit
def longer_seqlen(doc: DocumentInfo) -> tl.tensor:
    return tl.maximum(doc.q.seqlen, doc.k.seqlen)
