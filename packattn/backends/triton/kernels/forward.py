"""The forward kernel: FlashAttention's online softmax, over the keys of one document.

A program computes `block_m` query rows of one document and one KV head. GQA is packed into those
rows, so a short document fills the tile, and K and V are loaded once for the whole group. In a
tree, the rows are of one segment, and the mainloop runs once for each run of its path.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import (
    gemm_accumulate,
    gemm_nt,
    load_tile,
    scale_tile,
    store_tile,
    zero_tile,
)
from packattn.backends.triton.kernels.documents import load_document
from packattn.backends.triton.kernels.memory import (
    advance,
    store_row_stats,
    tile_rows,
    view_contiguous,
    view_input,
    view_row_stats,
)
from packattn.backends.triton.kernels.ranges import (
    nonempty_loop,
    sees_a_key,
    tile_kv_range,
    tile_needs_mask,
)
from packattn.backends.triton.kernels.records import (
    ByteStrides,
    DocumentInfo,
    ProblemSizes,
    ScoreParams,
    TensorView,
    TileRows,
    VarlenParams,
)
from packattn.backends.triton.kernels.scheduler import find_batch, head_and_tile, longest_first
from packattn.backends.triton.kernels.scores import (
    LN_2,
    LOG2_E,
    apply_mask,
    compute_scores,
    dropout_scale,
)
from packattn.backends.triton.kernels.trees import start_of_walk, walk_up


@triton.jit
def mainloop(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tuple,
    q_tile: tl.tuple,
    queries: TileRows,
    k_view: TensorView,
    v_view: TensorView,
    doc: DocumentInfo,
    first_head: tl.tensor,
    scoring: ScoreParams,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Takes the keys of `doc` into the softmax so far."""
    BLOCK_N: tl.constexpr = CONFIG.block_n
    start, stop = tile_kv_range(queries, doc)
    start, steps = nonempty_loop(start, tl.cdiv(stop - start, BLOCK_N), doc.k.seqlen)
    # On ROCm the loop counts rows, because over steps it trips an assertion in LLVM.
    IN_ROWS: tl.constexpr = not CONFIG.on_nvidia
    stop = start + steps * BLOCK_N if IN_ROWS else steps
    for i in range(start if IN_ROWS else 0, stop, BLOCK_N if IN_ROWS else 1):
        keys = tile_rows(i if IN_ROWS else start + i * BLOCK_N, doc.k, BLOCK_N, GROUP=1)
        k_tile = load_tile(k_view, keys, CONFIG.head_dim, CONFIG.block_d)
        qk = gemm_nt(q_tile, k_tile)
        scores, _ = compute_scores(qk, queries, keys, doc, first_head, scoring, Q_AXIS=0)
        needs_mask = tile_needs_mask(queries, keys, doc, BLOCK_N)
        no_bias = tl.zeros_like(row_max)
        scores = apply_mask(scores, no_bias, needs_mask, queries, keys, doc, Q_AXIS=0)

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        safe_max = tl.where(new_max == float("-inf"), 0.0, new_max)  # no key seen yet
        p = tl.exp2(scores - safe_max[:, None])
        alpha = tl.exp2(row_max - safe_max)
        row_sum = row_sum * alpha + tl.sum(p, 1)
        row_max = new_max

        if scoring.dropout_seed is not None:
            p *= dropout_scale(queries, keys, doc, first_head, scoring, Q_AXIS=0)
        v_tile = load_tile(v_view, keys, CONFIG.head_dim_v, CONFIG.block_d)
        acc = gemm_accumulate(scale_tile(acc, alpha[:, None]), p, v_tile)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["cache_tiles", *ProblemSizes._fields])
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,  # [total_q, heads, head_dim_v]
    lse: tl.tensor,  # [heads, total_q]
    varlen: VarlenParams,
    scoring: ScoreParams,
    q_strides: ByteStrides,
    k_strides: ByteStrides,
    v_strides: ByteStrides,
    cache_tiles: tl.int32,  # the tiles whose K and V fit L2 at once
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
    BLOCK_M: tl.constexpr = CONFIG.block_m
    GROUP: tl.constexpr = CONFIG.group
    sizes = ProblemSizes(
        num_segments=num_segments, kv_heads=kv_heads,
        total_q=total_q, row_length_q=row_length_q, total_k=total_k, row_length_k=row_length_k,
        window_left=window_left, window_right=window_right,
    )  # fmt: skip
    work = longest_first(find_batch(varlen, sizes, CONFIG, COUNT_KEYS=False), kv_heads)
    if work.num_tiles == 0:
        return
    doc = load_document(work.segment, varlen, sizes)
    kv_head, tile = head_and_tile(work, cache_tiles // work.num_tiles, kv_heads)
    first_head = kv_head * GROUP
    m_block = work.num_tiles - 1 - tile  # a causal document's costliest tile goes first

    queries = tile_rows(m_block * BLOCK_M, doc.q, BLOCK_M, GROUP)
    q_view = view_input(q, q_strides, doc.q, row_length_q, first_head)
    k_view = view_input(k, k_strides, doc.k, row_length_k, kv_head)
    v_view = view_input(v, v_strides, doc.k, row_length_k, kv_head)
    q_tile = load_tile(q_view, queries, CONFIG.head_dim, CONFIG.block_d)

    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = zero_tile(BLOCK_M, CONFIG.head_dim_v, CONFIG.block_d)
    if scoring.sinks is not None:  # a sink is one more key, whose value is 0
        row_max = tl.load(scoring.sinks + first_head + queries.head) * LOG2_E
        row_sum += 1.0

    if varlen.tree is None:
        row_max, row_sum, acc = mainloop(
            row_max, row_sum, acc, q_tile, queries, k_view, v_view, doc, first_head, scoring, CONFIG
        )
    else:
        at = start_of_walk(doc)
        while at.segment >= 0:
            run, at = walk_up(at, queries, doc, varlen, sizes)
            k_run, v_run = [advance(x, run.k.start - doc.k.start) for x in (k_view, v_view)]
            row_max, row_sum, acc = mainloop(
                row_max, row_sum, acc, q_tile, queries, k_run, v_run, run, first_head, scoring,
                CONFIG,
            )  # fmt: skip

    # Epilogue. A row that sees no key gets an output of 0 and an LSE of minus infinity.
    valid = sees_a_key(queries, doc)
    row_sum = tl.where(valid, row_sum, 1.0)
    out_view = view_contiguous(out, doc.q, kv_heads * GROUP, first_head, CONFIG.head_dim_v)
    store_tile(out_view, queries, scale_tile(acc, 1 / row_sum[:, None]), valid, CONFIG.head_dim_v)
    row_lse = tl.where(valid, (row_max + tl.log2(row_sum)) * LN_2, float("-inf"))
    store_row_stats(view_row_stats(lse, doc.q, total_q, first_head), queries, row_lse)
