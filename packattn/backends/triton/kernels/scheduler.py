"""The tile scheduler: how a program finds its document, and its tile within that document.

Segment `s` gets the grid's tiles from `cu_seqlens[s] // BLOCK + s` on. That sequence rises, and
leaves each segment enough tiles wherever it starts. So `tokens // BLOCK + segments + 1` tiles cover
any `cu_seqlens`, and the host sizes the grid without reading them. The padding after the last
offset counts as one more segment.

    cu_seqlens   0         70  75             200      BLOCK = 64, 230 tokens
    tiles        0    1    2   3    4    5    6        tile 5 has nothing to do
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import (
    DocumentInfo,
    ProblemSizes,
    SegmentSpan,
    VarlenParams,
)

PROBES = tl.constexpr(32)  # one for each lane of a warp, so the search needs no barrier


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def first_tile(
    segment: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT_KEYS: tl.constexpr,
) -> tl.tensor:
    """With `COUNT_KEYS`, a segment gets enough tiles for its keys as well as for its queries."""
    rows = clamp(tl.load(varlen.cu_seqlens_q + segment), 0, sizes.total_q) * GROUP
    if COUNT_KEYS:
        rows += clamp(tl.load(varlen.cu_seqlens_k + segment), 0, sizes.total_k)
    return rows // BLOCK + segment


@triton.jit
def find_work_tile(
    index: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The segment that tile `index` of the grid belongs to, and the tile's index within it.

    A 32-way search: two rounds of loads for 1,000 documents, three for 32,000.
    """
    low = tl.zeros_like(index)
    high = tl.minimum(sizes.num_segments, index)
    while low < high:
        stride = tl.cdiv(high - low, PROBES)
        probes = tl.minimum(low + (1 + tl.arange(0, PROBES)) * stride, high)
        reached = first_tile(probes, varlen, sizes, BLOCK, GROUP, COUNT_KEYS) <= index
        low = tl.max(tl.where(reached, probes, low), 0)
        high = tl.minimum(low + stride - 1, high)
    return low, tl.maximum(index - first_tile(low, varlen, sizes, BLOCK, GROUP, COUNT_KEYS), 0)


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
    has_seqused = ~is_tail & (seqused.to(tl.int64) != cu_seqlens.to(tl.int64))
    seqlen = clamp(tl.load(seqused + segment, mask=has_seqused, other=seqlen), 0, seqlen)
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
    return DocumentInfo(segment, q, k, window_left, window_right)


@triton.jit
def longer_seqlen(doc: DocumentInfo) -> tl.tensor:
    return tl.maximum(doc.q.seqlen, doc.k.seqlen)


@triton.jit
def in_this_launch(doc: DocumentInfo, CONFIG: tl.constexpr) -> tl.tensor:
    """Each pass has one launch for the short documents and one for the long."""
    return (longer_seqlen(doc) <= CONFIG.max_short_seqlen) == CONFIG.is_short
