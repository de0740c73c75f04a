"""`delta = rowsum(dO * O) - dLSE`, which the backward needs for every query row.

The dK/dV loop reads it from the workspace, beside the LSE. These row stats get there in one of
three ways, which all give the same bits:

- `backward_preprocess` stores them. That reads dO once more, so it serves only long documents,
  packs small enough to stay in L2, and trees, whose key tiles read the rows of other segments.
- In any other document, delta is inline. Each program stores its own query tile's, and signals. A
  document's programs start together, so nearly always all have done so before a dK/dV loop starts.
- If not, that program computes the rows that it needs into a private copy. None ever waits.

Never compute delta inside the dK/dV loop. On sm_90, Triton 3.9 single-buffers a tile of dO that
also feeds arithmetic, and refills it while `wgmma` is still reading it.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import load_tile, rowwise_dot
from packattn.backends.triton.kernels.documents import load_document, longer_seqlen
from packattn.backends.triton.kernels.memory import (
    load_row_stats,
    tile_rows,
    view_contiguous,
    view_input,
    view_row_stats,
)
from packattn.backends.triton.kernels.records import (
    ByteStrides,
    DeltaInputs,
    DocumentInfo,
    ProblemSizes,
    SegmentSpan,
    TileRows,
    VarlenParams,
)
from packattn.backends.triton.kernels.scheduler import find_segment
from packattn.backends.triton.kernels.scores import LOG2_E
from packattn.backends.triton.kernels.workspace import (
    COUNTER_RUN,
    SPLITS_ARRIVED,
    STATS_STORED,
    counter_ptr,
    row_stats_ptr,
)


@triton.jit
def delta_is_inline(doc: DocumentInfo, max_inline_seqlen: tl.tensor) -> tl.tensor:
    return longer_seqlen(doc) <= max_inline_seqlen


@triton.jit
def delta_inputs(
    out: tl.tensor,
    do: tl.tensor,
    do_strides: ByteStrides,
    lse: tl.tensor,
    dlse: tl.tensor,
    span: SegmentSpan,
    first_head: tl.tensor,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
) -> DeltaInputs:
    heads = sizes.kv_heads * CONFIG.group
    return DeltaInputs(
        out=view_contiguous(out, span, heads, first_head, CONFIG.head_dim_v),
        do=view_input(do, do_strides, span, sizes.row_length_q, first_head),
        lse=view_row_stats(lse, span, sizes.total_q, first_head),
        dlse=view_row_stats(lse if dlse is None else dlse, span, sizes.total_q, first_head),
    )


@triton.jit
def compute_delta(
    inputs: DeltaInputs,
    queries: TileRows,
    do: tl.tuple,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> tl.tensor:
    out = load_tile(inputs.out, queries, CONFIG.head_dim_v, CONFIG.block_d)
    delta = rowwise_dot(out, do)
    if HAS_DLSE:
        delta -= load_row_stats(inputs.dlse, queries)
    return delta


@triton.jit
def row_stats_ptrs(stats: tl.tensor, queries: TileRows) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to each row's `-lse * log2(e)`, and to its delta. `stats` is the document's."""
    row = tl.arange(0, queries.token.shape[0])
    pairs = stats + 2 * tl.cast(queries.first_row, tl.int64) + 2 * row
    return pairs, pairs + 1


@triton.jit
def save_row_stats(stats: tl.tensor, queries: TileRows, lse: tl.tensor, delta: tl.tensor) -> None:
    lse_ptrs, delta_ptrs = row_stats_ptrs(stats, queries)
    tl.store(lse_ptrs, lse * -LOG2_E, mask=queries.in_document)
    tl.store(delta_ptrs, delta, mask=queries.in_document)


@triton.jit
def fill_row_stats(
    stats: tl.tensor,
    inputs: DeltaInputs,
    span: SegmentSpan,
    first_row: tl.tensor,
    steps: tl.tensor,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> None:
    """Whole steps of the dK/dV loop, cut off at the end of `span`."""
    ROWS: tl.constexpr = CONFIG.block_m_dkv  # so the stages fit in the dK/dV loop's shared memory
    for step in tl.range(steps, num_stages=CONFIG.num_stages):
        queries = tile_rows(first_row + step * ROWS, span, ROWS, CONFIG.group)
        do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
        delta = compute_delta(inputs, queries, do, CONFIG, HAS_DLSE)
        save_row_stats(stats, queries, load_row_stats(inputs.lse, queries), delta)


@triton.jit(do_not_specialize=["max_inline_seqlen", *ProblemSizes._fields])
def backward_preprocess(
    do: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    workspace: tl.tensor,
    varlen: VarlenParams,
    do_strides: ByteStrides,
    max_inline_seqlen: tl.int32,
    num_segments: tl.int32,
    kv_heads: tl.int32,
    total_q: tl.int32,
    row_length_q: tl.int32,
    total_k: tl.int32,
    row_length_k: tl.int32,
    window_left: tl.int32,
    window_right: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    """For one KV head and a run of tokens: clears counters, and stores row stats not inline."""
    GROUP: tl.constexpr = CONFIG.group
    sizes = ProblemSizes(
        num_segments=num_segments, kv_heads=kv_heads,
        total_q=total_q, row_length_q=row_length_q, total_k=total_k, row_length_k=row_length_k,
        window_left=window_left, window_right=window_right,
    )  # fmt: skip
    kv_head = tl.program_id(0) % kv_heads
    token = tl.program_id(0) // kv_heads * COUNTER_RUN
    run = token + tl.arange(0, COUNTER_RUN)
    tl.store(counter_ptr(workspace, STATS_STORED, kv_head, run, sizes), 0)
    tl.store(counter_ptr(workspace, SPLITS_ARRIVED, kv_head, run, sizes), 0)

    stop = tl.minimum(token + COUNTER_RUN, total_q)
    while token < stop:
        doc = load_document(find_segment(token, varlen, sizes), varlen, sizes)
        if ~delta_is_inline(doc, max_inline_seqlen):
            seqlen = tl.minimum(doc.q.seqlen, stop - doc.q.start)  # up to the end of this run
            span = SegmentSpan(doc.q.start, seqlen, seqlen)
            first_row = tl.maximum(token - span.start, 0) * GROUP
            fill_row_stats(
                row_stats_ptr(workspace, 0, kv_head, span.start, sizes, GROUP),
                delta_inputs(out, do, do_strides, lse, dlse, span, kv_head * GROUP, sizes, CONFIG),
                span, first_row, tl.cdiv(seqlen * GROUP - first_row, CONFIG.block_m_dkv),
                CONFIG, HAS_DLSE=dlse is not None,
            )  # fmt: skip
        token = tl.maximum(doc.q.start + doc.q.seqlen_padded, token + 1)  # even with bad offsets
