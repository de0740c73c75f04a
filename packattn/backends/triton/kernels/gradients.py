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
from packattn.backends.triton.kernels.memory import advance, tile_rows
from packattn.backends.triton.kernels.ranges import (
    nonempty_loop,
    tile_kv_range,
    tile_needs_mask,
    unmasked_rows,
)
from packattn.backends.triton.kernels.records import (
    BackwardInputs,
    DkvSplit,
    DocumentInfo,
    ProblemSizes,
    ScoreParams,
    TileRows,
    VarlenParams,
)
from packattn.backends.triton.kernels.scores import along, apply_mask, compute_scores, dropout_scale
from packattn.backends.triton.kernels.trees import (
    find_sweep,
    load_subtree,
    run_of,
    start_of_walk,
    walk_up,
)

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
    doc: DocumentInfo,
    first_head: tl.tensor,
    scoring: ScoreParams,
    Q_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """P after dropout, and dS. The caller multiplies by `scale`, once, after its loop."""
    scores, dtanh = compute_scores(qk, queries, keys, doc, first_head, scoring, Q_AXIS)
    p = tl.exp2(apply_mask(scores, neg_lse, needs_mask, queries, keys, doc, Q_AXIS))
    keep = 1.0
    if scoring.dropout_seed is not None:
        keep = dropout_scale(queries, keys, doc, first_head, scoring, Q_AXIS)
    return p * keep, p * (dp * keep - along(delta, Q_AXIS)) * dtanh


@triton.jit
def dq_mainloop(
    dq: tl.tuple,
    inputs: BackwardInputs,
    doc: DocumentInfo,
    queries: TileRows,
    q: tl.tuple,
    do: tl.tuple,
    neg_lse: tl.tensor,
    delta: tl.tensor,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    BLOCK_N: tl.constexpr = CONFIG.block_n
    k_view = advance(inputs.k, doc.k.start - inputs.doc.k.start)
    v_view = advance(inputs.v, doc.k.start - inputs.doc.k.start)
    start, stop = tile_kv_range(queries, doc)
    start, steps = nonempty_loop(start, tl.cdiv(stop - start, BLOCK_N), doc.k.seqlen)
    for step in range(steps):
        keys = tile_rows(start + step * BLOCK_N, doc.k, BLOCK_N, GROUP=1)
        k = load_tile(k_view, keys, CONFIG.head_dim, CONFIG.block_d)
        v = load_tile(v_view, keys, CONFIG.head_dim_v, CONFIG.block_d)
        needs_mask = tile_needs_mask(queries, keys, doc, BLOCK_N)
        qk = gemm_nt(q, k)
        dp = gemm_nt(do, v)
        _, ds = softmax_backward(
            qk, dp, neg_lse=neg_lse, delta=delta, queries=queries, keys=keys,
            needs_mask=needs_mask, doc=doc, first_head=inputs.first_head, scoring=scoring, Q_AXIS=0,
        )  # fmt: skip
        dq = gemm_accumulate(dq, ds, k)
    return dq


@triton.jit
def compute_dq(
    inputs: BackwardInputs,
    queries: TileRows,
    q: tl.tuple,
    do: tl.tuple,
    neg_lse: tl.tensor,
    delta: tl.tensor,
    varlen: VarlenParams,
    scoring: ScoreParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    dq = zero_tile(CONFIG.block_m, CONFIG.head_dim, CONFIG.block_d)
    if varlen.tree is None:
        dq = dq_mainloop(dq, inputs, inputs.doc, queries, q, do, neg_lse, delta, scoring, CONFIG)
    else:
        at = start_of_walk(inputs.doc)
        while at.segment >= 0:
            run, at = walk_up(at, queries, inputs.doc, varlen, sizes)
            dq = dq_mainloop(dq, inputs, run, queries, q, do, neg_lse, delta, scoring, CONFIG)
    return scale_tile(dq, scoring.scale)


@triton.jit
def dkv_mainloop(
    dk: tl.tuple,
    dv: tl.tuple,
    inputs: BackwardInputs,
    doc: DocumentInfo,
    keys: TileRows,
    k: tl.tuple,
    v: tl.tuple,
    first_row: tl.tensor,
    steps: tl.tensor,
    stats: tl.tensor,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Scores are transposed here, so that P and dS feed their GEMMs from registers.

    A short document's key tiles run at once, so they sweep from the last query back, and meet each
    row together. A long one's start in turn. Each sweeps on from its diagonal, and finds in L2 the
    rows that the next has just read.
    """
    BLOCK_M: tl.constexpr = CONFIG.block_m_dkv
    BLOCK_N: tl.constexpr = CONFIG.block_n_dkv
    backwards = doc.k.seqlen <= MAX_BACKWARDS_TILES * BLOCK_N
    start_m = first_row + tl.where(backwards, steps - 1, 0) * BLOCK_M
    start_m, steps = nonempty_loop(start_m, steps, doc.q.seqlen * CONFIG.group)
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
            needs_mask=needs_mask, doc=doc, first_head=inputs.first_head, scoring=scoring, Q_AXIS=1,
        )  # fmt: skip
        if WITH_DV:
            dv = gemm_accumulate(dv, p, do)
        if WITH_DK:
            dk = gemm_accumulate(dk, ds, q)
        start_m += stride
    return dk, dv


@triton.jit
def compute_dkv(
    inputs: BackwardInputs,
    keys: TileRows,
    split: DkvSplit,
    stats: tl.tensor,
    varlen: VarlenParams,
    scoring: ScoreParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    k = load_tile(inputs.k, keys, CONFIG.head_dim, CONFIG.block_d)
    v = load_tile(inputs.v, keys, CONFIG.head_dim_v, CONFIG.block_d)
    dk = zero_tile(CONFIG.block_n_dkv, CONFIG.head_dim, CONFIG.block_d)
    dv = zero_tile(CONFIG.block_n_dkv, CONFIG.head_dim_v, CONFIG.block_d)
    if varlen.tree is None:
        dk, dv = dkv_mainloop(
            dk, dv, inputs, inputs.doc, keys, k, v, split.first_row, split.steps, stats, scoring,
            CONFIG, WITH_DK, WITH_DV,
        )  # fmt: skip
    else:
        HAS_ALIBI: tl.constexpr = scoring.alibi_slopes is not None
        subtree = load_subtree(inputs.doc, varlen, sizes)
        sweep = find_sweep(subtree.segment, keys, split, subtree, varlen, sizes, CONFIG, HAS_ALIBI)
        is_due = tl.full([], True, tl.int1)  # even with no steps, as for any mainloop
        while is_due:
            dk, dv = dkv_mainloop(
                dk, dv, inputs, run_of(sweep, subtree), keys, k, v, sweep.first_row, sweep.steps,
                stats, scoring, CONFIG, WITH_DK, WITH_DV,
            )  # fmt: skip
            # Read again, so that what the mainloop does not need holds no register through it.
            again = load_subtree(inputs.doc, varlen, sizes)
            sweep = find_sweep(
                sweep.next_segment, keys, split, again, varlen, sizes, CONFIG, HAS_ALIBI
            )
            is_due = sweep.steps > 0
    return scale_tile(dk, scoring.scale), dv
