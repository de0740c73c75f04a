"""The backward kernel: one pass, with no atomics and no float32 `dq_accum`.

The program for block `j` of one document and one KV head runs two loops:

    1. dQ of query block j. With GQA, that is `group` tiles of rows.         keys
    2. dK and dV of key block j, summed over the group's heads.             . . . .
                                                                    queries 1 * . .    j = 1
Under a causal mask, the two add up to the same work for every `j`.         . 2 . .    *: both
                                                                            . 2 . .
Separate loops keep the accumulators of dQ and of dK/dV from competing for registers. The dK/dV loop
needs every register of a thread, so it comes last, when nothing else is live.

    dP = dO V^T,    dS = P * (dP - delta),    delta = rowsum(dO * O) - dLSE

There is no preprocessing kernel for delta, though the dK/dV loop needs it for its whole Q range:

- In a document of up to `max_recompute_seqlen` tokens, each program first computes it, into its own
  copy of the scratch buffer. The launch reads O and dO anyway, so this adds only cache hits.
- A longer document would reread O and dO too often. The launch for short documents, which runs
  first and would otherwise skip that document, stores its delta once.

Never compute delta inside the dK/dV loop. On sm_90, Triton 3.9 single-buffers a tile of dO that
also feeds arithmetic, and refills it while `wgmma` is still reading it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import (
    gemm_accumulate,
    gemm_nt,
    load_tile,
    rowwise_dot,
    scale_tile,
    store_tile,
    zero_tile,
)
from packattn.backends.triton.kernels.memory import (
    load_row_stats,
    store_row_stats,
    tile_rows,
    view_contiguous,
    view_input,
    view_row_stats,
)
from packattn.backends.triton.kernels.ranges import (
    nonempty_loop_bounds,
    sees_a_key,
    tile_kv_range,
    tile_needs_mask,
    tile_q_range,
)
from packattn.backends.triton.kernels.records import (
    DocumentInfo,
    ProblemSizes,
    ScoreParams,
    StridedInput,
    TensorView,
    TileRows,
    VarlenParams,
)
from packattn.backends.triton.kernels.scheduler import (
    find_work_tile,
    in_this_launch,
    load_document,
    longer_seqlen,
)
from packattn.backends.triton.kernels.scores import (
    LOG2_E,
    along,
    apply_mask,
    compute_scores,
    dropout_scale,
)


class BackwardInputs(NamedTuple):
    """What a program reads, offset to its document and its group of heads."""

    doc: DocumentInfo
    first_head: Any
    q: TensorView
    k: TensorView
    v: TensorView
    out: TensorView
    do: TensorView
    lse: TensorView
    dlse: TensorView
    scratch: Any  # points at the document's first row


@triton.jit
def compute_delta(
    inputs: BackwardInputs,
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
def recomputes_delta(doc: DocumentInfo, CONFIG: tl.constexpr) -> tl.tensor:
    return longer_seqlen(doc) <= CONFIG.max_recompute_seqlen


@triton.jit
def scratch_ptrs(inputs: BackwardInputs, queries: TileRows) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to each row's `-lse * log2(e)`, and to its delta.

    The pairs lie in packed-GQA row order, so the dK/dV loop reaches them by constant offsets. In
    `[heads, total_q]`, each column that a thread holds would take two registers for its address.
    """
    row = tl.arange(0, queries.token.shape[0])
    pairs = inputs.scratch + 2 * tl.cast(queries.first_row, tl.int64) + 2 * row
    return pairs, pairs + 1


@triton.jit
def fill_scratch(
    inputs: BackwardInputs,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> None:
    # For long documents, half tiles keep this loop's stages within the dK/dV loop's shared memory.
    WHOLE_TILES: tl.constexpr = CONFIG.is_short or CONFIG.block_m == 16
    ROWS: tl.constexpr = CONFIG.block_m if WHOLE_TILES else CONFIG.block_m // 2
    for start_m in tl.range(first_row, stop_row, ROWS, num_stages=CONFIG.num_stages):
        queries = tile_rows(start_m, inputs.doc.q, ROWS, CONFIG.group)
        do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
        lse_ptrs, delta_ptrs = scratch_ptrs(inputs, queries)
        delta = compute_delta(inputs, queries, do, CONFIG, HAS_DLSE)
        tl.store(lse_ptrs, load_row_stats(inputs.lse, queries) * -LOG2_E, mask=queries.in_document)
        tl.store(delta_ptrs, delta, mask=queries.in_document)


@triton.jit
def softmax_backward(
    qk: tl.tensor,
    dp: tl.tensor,
    neg_lse: tl.tensor,  # -lse * log2(e)
    delta: tl.tensor,
    queries: TileRows,
    keys: TileRows,
    needs_mask: tl.tensor,
    inputs: BackwardInputs,
    scoring: ScoreParams,
    Q_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """P after dropout, and dS. The caller multiplies by `scale`, once, after its loop."""
    doc = inputs.doc
    scores, dtanh = compute_scores(qk, queries, keys, doc, inputs.first_head, scoring, Q_AXIS)
    p = tl.exp2(apply_mask(scores, neg_lse, needs_mask, queries, keys, doc, Q_AXIS))
    keep = 1.0
    if scoring.dropout_seed is not None:
        keep = dropout_scale(queries, keys, doc, inputs.first_head, scoring, Q_AXIS)
    return p * keep, p * (dp * keep - along(delta, Q_AXIS)) * dtanh


@triton.jit
def dkv_mainloop(
    inputs: BackwardInputs, keys: TileRows, scoring: ScoreParams, CONFIG: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """dK and dV. Scores are transposed here, so that P and dS feed their GEMMs from registers."""
    BLOCK_M: tl.constexpr = CONFIG.block_m_dkv
    BLOCK_N: tl.constexpr = CONFIG.block_n_dkv
    doc = inputs.doc
    k = load_tile(inputs.k, keys, CONFIG.head_dim, CONFIG.block_d)
    v = load_tile(inputs.v, keys, CONFIG.head_dim_v, CONFIG.block_d)
    dk = zero_tile(BLOCK_N, CONFIG.head_dim, CONFIG.block_d)
    dv = zero_tile(BLOCK_N, CONFIG.head_dim_v, CONFIG.block_d)

    start, stop = tile_q_range(keys, doc)
    start, stop = nonempty_loop_bounds(start, stop, doc.q, CONFIG.group)
    for start_m in range(start, stop, BLOCK_M):
        queries = tile_rows(start_m, doc.q, BLOCK_M, CONFIG.group)
        q = load_tile(inputs.q, queries, CONFIG.head_dim, CONFIG.block_d)
        do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
        lse_ptrs, delta_ptrs = scratch_ptrs(inputs, queries)
        neg_lse = tl.load(lse_ptrs, mask=queries.in_document, other=0.0)
        delta = tl.load(delta_ptrs, mask=queries.in_document, other=0.0)

        # dK and dV sum over query rows, so those past the document's end must be masked as well.
        needs_mask = tile_needs_mask(queries, keys, doc, BLOCK_N)
        needs_mask |= start_m + BLOCK_M > doc.q.seqlen * CONFIG.group
        qk = gemm_nt(k, q)
        dp = gemm_nt(v, do)
        p, ds = softmax_backward(
            qk, dp, neg_lse=neg_lse, delta=delta, queries=queries, keys=keys,
            needs_mask=needs_mask, inputs=inputs, scoring=scoring, Q_AXIS=1,
        )  # fmt: skip
        dv = gemm_accumulate(dv, p, do)
        dk = gemm_accumulate(dk, ds, q)
    return scale_tile(dk, scoring.scale), dv


@triton.jit
def dq_mainloop(
    inputs: BackwardInputs,
    queries: TileRows,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """dQ, and the rows' LSE and delta, from which the sinks' gradient follows."""
    BLOCK_M: tl.constexpr = CONFIG.block_m
    BLOCK_N: tl.constexpr = CONFIG.block_n
    doc = inputs.doc
    q = load_tile(inputs.q, queries, CONFIG.head_dim, CONFIG.block_d)
    do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
    lse = load_row_stats(inputs.lse, queries)
    if CONFIG.is_short or recomputes_delta(doc, CONFIG):
        delta = compute_delta(inputs, queries, do, CONFIG, HAS_DLSE)
    else:
        delta = tl.load(scratch_ptrs(inputs, queries)[1], mask=queries.in_document, other=0.0)
    dq = zero_tile(BLOCK_M, CONFIG.head_dim, CONFIG.block_d)

    start, stop = tile_kv_range(queries, doc)
    start, stop = nonempty_loop_bounds(start, stop, doc.k, GROUP=1)
    for start_n in range(start, stop, BLOCK_N):
        keys = tile_rows(start_n, doc.k, BLOCK_N, GROUP=1)
        k = load_tile(inputs.k, keys, CONFIG.head_dim, CONFIG.block_d)
        v = load_tile(inputs.v, keys, CONFIG.head_dim_v, CONFIG.block_d)
        needs_mask = tile_needs_mask(queries, keys, doc, BLOCK_N)
        qk = gemm_nt(q, k)
        dp = gemm_nt(do, v)
        _, ds = softmax_backward(
            qk, dp, neg_lse=lse * -LOG2_E, delta=delta, queries=queries, keys=keys,
            needs_mask=needs_mask, inputs=inputs, scoring=scoring, Q_AXIS=0,
        )  # fmt: skip
        dq = gemm_accumulate(dq, ds, k)
    return scale_tile(dq, scoring.scale), lse, delta


@triton.jit(do_not_specialize=["num_splits", *ProblemSizes._fields])
def attention_backward(
    q: StridedInput,
    k: StridedInput,
    v: StridedInput,
    do: StridedInput,
    out: tl.tensor,  # [total_q, heads, head_dim_v]
    lse: tl.tensor,  # [heads, total_q]
    dlse: tl.tensor,  # likewise, or None
    scratch: tl.tensor,  # [copies, kv_heads, total_q * group, 2]
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dsinks: tl.tensor,  # [heads, total_q], which the host sums over tokens
    varlen: VarlenParams,
    scoring: ScoreParams,
    num_splits: tl.int32,  # programs for each block: 1, or one for dK/dV and `group` for dQ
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
    BLOCK_M: tl.constexpr = CONFIG.block_m  # query rows in a tile of dQ
    BLOCK_N: tl.constexpr = CONFIG.block_n_dkv  # keys in a tile of dK and dV
    GROUP: tl.constexpr = CONFIG.group
    HAS_DLSE: tl.constexpr = dlse is not None
    IS_CROSS: tl.constexpr = varlen.cu_seqlens_k is not None
    tl.static_assert(BLOCK_M == BLOCK_N)
    sizes = ProblemSizes(
        num_segments=num_segments, kv_heads=kv_heads,
        total_q=total_q, row_length_q=row_length_q, total_k=total_k, row_length_k=row_length_k,
        window_left=window_left, window_right=window_right,
    )  # fmt: skip
    split = tl.program_id(0) % num_splits
    pid = tl.program_id(0) // num_splits
    kv_head = pid % kv_heads
    segment, block = find_work_tile(
        pid // kv_heads, varlen, sizes, BLOCK_N, GROUP=1, COUNT_KEYS=IS_CROSS
    )
    doc = load_document(segment, varlen, sizes)

    heads = kv_heads * GROUP
    first_head = kv_head * GROUP
    recomputes = recomputes_delta(doc, CONFIG)
    copy = tl.where(recomputes, block, 0).to(tl.int64)
    inputs = BackwardInputs(
        doc=doc,
        first_head=first_head,
        q=view_input(q, doc.q, row_length_q, first_head),
        k=view_input(k, doc.k, row_length_k, kv_head),
        v=view_input(v, doc.k, row_length_k, kv_head),
        out=view_contiguous(out, doc.q, heads, first_head, CONFIG.head_dim_v),
        do=view_input(do, doc.q, row_length_q, first_head),
        lse=view_row_stats(lse, doc.q, total_q, first_head),
        dlse=view_row_stats(dlse if HAS_DLSE else lse, doc.q, total_q, first_head),
        scratch=scratch + ((copy * kv_heads + kv_head) * total_q + doc.q.start) * (2 * GROUP),
    )
    # This program's tiles of dQ. If the block is not split, that is all `GROUP` of them. Otherwise
    # split 0 computes dK and dV, and each other split computes one tile of dQ.
    m_block_min = block * GROUP + tl.maximum(split - 1, 0)
    m_block_max = block * GROUP + tl.where(num_splits == 1, GROUP, split)
    m_block_max = tl.minimum(m_block_max, tl.cdiv(doc.q.seqlen_padded * GROUP, BLOCK_M))

    if ~in_this_launch(doc, CONFIG):
        if CONFIG.is_short and ~recomputes:  # store a long document's delta for the next launch
            first_row, stop_row = m_block_min * BLOCK_M, m_block_max * BLOCK_M
            fill_scratch(inputs, first_row, stop_row, CONFIG, HAS_DLSE)
        return

    # Recompute delta before dQ. Next to the dK/dV loop, its addresses would make that loop spill.
    if (split == 0) & recomputes:
        keys = tile_rows(block * BLOCK_N, doc.k, BLOCK_N, GROUP=1)
        start, stop = tile_q_range(keys, doc)
        stop = tl.where(start < stop, doc.q.seqlen, start)  # that loop may read past its Q range
        fill_scratch(inputs, start * GROUP, stop * GROUP, CONFIG, HAS_DLSE)

    dq_view = view_contiguous(dq, doc.q, heads, first_head, CONFIG.head_dim)
    for m_block in range(m_block_min, m_block_max):
        queries = tile_rows(m_block * BLOCK_M, doc.q, BLOCK_M, GROUP)
        dq_tile, row_lse, row_delta = dq_mainloop(inputs, queries, scoring, CONFIG, HAS_DLSE)
        valid = sees_a_key(queries, doc)
        store_tile(dq_view, queries, dq_tile, valid, CONFIG.head_dim)
        if scoring.sinks is not None:
            sink = tl.load(scoring.sinks + first_head + queries.head)
            row_dsink = tl.where(valid, -tl.exp(sink - row_lse) * row_delta, 0.0)
            store_row_stats(view_row_stats(dsinks, doc.q, total_q, first_head), queries, row_dsink)

    if (split == 0) & (block * BLOCK_N < doc.k.seqlen_padded):
        keys = tile_rows(block * BLOCK_N, doc.k, BLOCK_N, GROUP=1)
        start, stop = tile_q_range(keys, doc)
        is_seen = start < stop
        tl.debug_barrier()  # other threads wrote the scratch
        dk_tile, dv_tile = dkv_mainloop(inputs, keys, scoring, CONFIG)
        dk_view = view_contiguous(dk, doc.k, kv_heads, kv_head, CONFIG.head_dim)
        dv_view = view_contiguous(dv, doc.k, kv_heads, kv_head, CONFIG.head_dim_v)
        valid_keys = keys.in_document & is_seen
        store_tile(dk_view, keys, dk_tile, valid_keys, CONFIG.head_dim)
        store_tile(dv_view, keys, dv_tile, valid_keys, CONFIG.head_dim_v)
