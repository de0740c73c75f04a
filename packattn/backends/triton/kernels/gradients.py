"""The backward's two mainloops: dQ of a query tile, and dK and dV of a key tile.

dP = dO V^T,    dS = P * (dP - delta),    dQ = dS K,    dK = dS^T Q,    dV = P^T dO
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import (
    gemm_accumulate,
    gemm_nt,
    load_tile,
    scale_tile,
    zero_tile,
)
from packattn.backends.triton.kernels.delta import row_stats_ptrs
from packattn.backends.triton.kernels.memory import tile_rows
from packattn.backends.triton.kernels.ranges import (
    nonempty_loop,
    tile_kv_range,
    tile_needs_mask,
    unmasked_rows,
)
from packattn.backends.triton.kernels.records import BackwardInputs, DkvSplit, ScoreParams, TileRows
from packattn.backends.triton.kernels.scores import along, apply_mask, compute_scores, dropout_scale

MAX_BACKWARDS_TILES = tl.constexpr(8)  # key tiles in a document whose sweeps run backwards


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
def dq_mainloop(
    inputs: BackwardInputs,
    queries: TileRows,
    q: tl.tuple,
    do: tl.tuple,
    neg_lse: tl.tensor,
    delta: tl.tensor,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    BLOCK_N: tl.constexpr = CONFIG.block_n
    doc = inputs.doc
    dq = zero_tile(CONFIG.block_m, CONFIG.head_dim, CONFIG.block_d)

    start, stop = tile_kv_range(queries, doc)
    start, steps = nonempty_loop(start, tl.cdiv(stop - start, BLOCK_N), doc.k.seqlen)
    for step in range(steps):
        keys = tile_rows(start + step * BLOCK_N, doc.k, BLOCK_N, GROUP=1)
        k = load_tile(inputs.k, keys, CONFIG.head_dim, CONFIG.block_d)
        v = load_tile(inputs.v, keys, CONFIG.head_dim_v, CONFIG.block_d)
        needs_mask = tile_needs_mask(queries, keys, doc, BLOCK_N)
        qk = gemm_nt(q, k)
        dp = gemm_nt(do, v)
        _, ds = softmax_backward(
            qk, dp, neg_lse=neg_lse, delta=delta, queries=queries, keys=keys,
            needs_mask=needs_mask, inputs=inputs, scoring=scoring, Q_AXIS=0,
        )  # fmt: skip
        dq = gemm_accumulate(dq, ds, k)
    return scale_tile(dq, scoring.scale)


@triton.jit
def dkv_mainloop(
    inputs: BackwardInputs,
    keys: TileRows,
    split: DkvSplit,
    stats: tl.tensor,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """dK and dV. Scores are transposed here, so that P and dS feed their GEMMs from registers.

    A short document's key tiles run at once, so they sweep from the last query back, and meet each
    row together. A long one's start in turn. Each sweeps on from its diagonal, and finds in L2 the
    rows that the next has just read.
    """
    BLOCK_M: tl.constexpr = CONFIG.block_m_dkv
    BLOCK_N: tl.constexpr = CONFIG.block_n_dkv
    doc = inputs.doc
    k = load_tile(inputs.k, keys, CONFIG.head_dim, CONFIG.block_d)
    v = load_tile(inputs.v, keys, CONFIG.head_dim_v, CONFIG.block_d)
    dk = zero_tile(BLOCK_N, CONFIG.head_dim, CONFIG.block_d)
    dv = zero_tile(BLOCK_N, CONFIG.head_dim_v, CONFIG.block_d)

    backwards = doc.k.seqlen <= MAX_BACKWARDS_TILES * BLOCK_N
    start_m = split.first_row + tl.where(backwards, split.steps - 1, 0) * BLOCK_M
    start_m, steps = nonempty_loop(start_m, split.steps, doc.q.seqlen * CONFIG.group)
    stride = tl.where(backwards, -BLOCK_M, BLOCK_M)
    unmasked_start, unmasked_stop = unmasked_rows(keys, doc, BLOCK_N, CONFIG.group)
    for _ in range(steps):
        queries = tile_rows(start_m, doc.q, BLOCK_M, CONFIG.group)
        q = load_tile(inputs.q, queries, CONFIG.head_dim, CONFIG.block_d)
        do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
        lse_ptrs, delta_ptrs = row_stats_ptrs(stats, queries)
        neg_lse = tl.load(lse_ptrs, mask=queries.in_document, other=0.0)
        delta = tl.load(delta_ptrs, mask=queries.in_document, other=0.0)

        # dK and dV sum over query rows, so those past the document's end must be masked as well.
        # With 16 rows, the mask costs hardly more than this test, and takes fewer registers.
        needs_mask = BLOCK_M == 16 or (start_m < unmasked_start) | (
            start_m > unmasked_stop - BLOCK_M
        )
        qk = gemm_nt(k, q)
        dp = gemm_nt(v, do)
        p, ds = softmax_backward(
            qk, dp, neg_lse=neg_lse, delta=delta, queries=queries, keys=keys,
            needs_mask=needs_mask, inputs=inputs, scoring=scoring, Q_AXIS=1,
        )  # fmt: skip
        if WITH_DV:
            dv = gemm_accumulate(dv, p, do)
        if WITH_DK:
            dk = gemm_accumulate(dk, ds, q)
        start_m += stride
    return scale_tile(dk, scoring.scale), dv
