"""The backward kernel: one pass, with no atomics and no float32 copy of dQ.

The program that owns tile `j` of a document and one key head works in two phases:

    1. dQ of the queries in tile j, one piece for each head         . . . .      1: a row
    2. dK and dV of key tile j, summed over the group's heads       1 * . .      2: a column
                                                                    . 2 . .      *: both
Under a causal mask their sum is the same for every `j`. Keeping    . 2 . .
the phases apart keeps their accumulators out of each other's registers. Phase 2 needs all that a
thread has, so it comes last, when nothing else is live.

    dS = P * (dO V^T - delta),    delta = rowsum(dO * O) - dLSE

Phase 2 needs delta for every query that sees its keys. In a document of up to `recompute_limit`
tokens each program works that out first, into a scratch copy of its own: the launch reads O and dO
anyway, so this adds no traffic past the cache. A longer document would reread them too often. Its
delta is stored once, by the programs of the short class's launch, which comes first and has nothing
else to do there.

Delta stays out of phase 2's loop for a second reason. On sm_90, Triton 3.9 single-buffers a tile of
dO that also feeds arithmetic, and refills it while `wgmma` is still reading it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.backends.triton.kernels.documents import (
    at_least_one_step,
    find_tile,
    in_size_class,
    is_edge,
    keys_of_tile,
    load_document,
    make_tile,
    queries_of_tile,
    sees_a_key,
    size_of,
)
from packattn.backends.triton.kernels.memory import (
    load_statistic,
    open_contiguous,
    open_input,
    open_statistic,
    store_statistic,
)
from packattn.backends.triton.kernels.records import (
    Cursor,
    Document,
    Pack,
    Scoring,
    Slots,
    Strided,
    Tile,
)
from packattn.backends.triton.kernels.scores import LOG2_E, along, dropout_gain, masked, to_scores
from packattn.backends.triton.kernels.slabs import (
    accumulate,
    all_products,
    load_tile,
    row_products,
    scaled,
    store_tile,
    zero_tile,
)


class Work(NamedTuple):
    """One document and one group of heads, with a cursor on each tensor that both phases read."""

    document: Document
    first_head: Any
    q: Cursor
    k: Cursor
    v: Cursor
    out: Cursor
    d_out: Cursor
    lse: Cursor
    d_lse: Cursor
    scratch: Any  # at the document's first row


@triton.jit
def compute_delta(
    work: Work, queries: Tile, d_out: tl.tuple, SHAPE: tl.constexpr, HAS_D_LSE: tl.constexpr
) -> tl.tensor:
    out = load_tile(work.out, queries, SHAPE.v_dim, SHAPE.slab)
    delta = row_products(out, d_out)
    if HAS_D_LSE:
        delta -= load_statistic(work.d_lse, queries)
    return delta


@triton.jit
def recomputes_delta(document: Document, SHAPE: tl.constexpr) -> tl.tensor:
    return size_of(document) <= SHAPE.recompute_limit


@triton.jit
def scratch_of(work: Work, queries: Tile) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of each row's LSE, negated and in base 2, and of its delta.

    They lie in the order of a tile's rows, so phase 2 reaches them by constant offsets. In
    `[heads, tokens]`, each column that a thread holds would take two registers for its address.
    """
    row = tl.arange(0, queries.token.shape[0])
    pairs = work.scratch + 2 * tl.cast(queries.first_row, tl.int64) + 2 * row
    return pairs, pairs + 1


@triton.jit
def fill_scratch(
    work: Work,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    SHAPE: tl.constexpr,
    HAS_D_LSE: tl.constexpr,
) -> None:
    # Half tiles keep the long class's stages within the shared memory that phase 2 takes anyway.
    ROWS: tl.constexpr = SHAPE.owned if SHAPE.short or SHAPE.owned == 16 else SHAPE.owned // 2
    for row in tl.range(first_row, stop_row, ROWS, num_stages=SHAPE.stages):
        queries = make_tile(row, work.document.q, ROWS, SHAPE.group)
        d_out = load_tile(work.d_out, queries, SHAPE.v_dim, SHAPE.slab)
        lse_at, delta_at = scratch_of(work, queries)
        delta = compute_delta(work, queries, d_out, SHAPE, HAS_D_LSE)
        tl.store(lse_at, load_statistic(work.lse, queries) * -LOG2_E, mask=queries.in_document)
        tl.store(delta_at, delta, mask=queries.in_document)


@triton.jit
def differentiate_softmax(
    products: tl.tensor,
    d_weights: tl.tensor,
    minus_lse: tl.tensor,  # in base 2
    delta: tl.tensor,
    queries: Tile,
    keys: Tile,
    edge: tl.tensor,
    work: Work,
    scoring: Scoring,
    Q_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that multiplied V, and the gradient of the products, less its factor `scale`."""
    document = work.document
    scores, derivative = to_scores(
        products, queries, keys, document, work.first_head, scoring, Q_AXIS
    )
    weights = tl.exp2(masked(scores, minus_lse, edge, queries, keys, document, Q_AXIS))
    gain = 1.0
    if scoring.seed is not None:
        gain = dropout_gain(queries, keys, document, work.first_head, scoring, Q_AXIS)
    return weights * gain, weights * (d_weights * gain - along(delta, Q_AXIS)) * derivative


@triton.jit
def key_gradients(
    work: Work, keys: Tile, scoring: Scoring, SHAPE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Scores are `[keys, queries]` here, so that they feed the next matmul from registers."""
    document = work.document
    k = load_tile(work.k, keys, SHAPE.qk_dim, SHAPE.slab)
    v = load_tile(work.v, keys, SHAPE.v_dim, SHAPE.slab)
    d_k = zero_tile(SHAPE.owned, SHAPE.qk_dim, SHAPE.slab)
    d_v = zero_tile(SHAPE.owned, SHAPE.v_dim, SHAPE.slab)

    start, stop = queries_of_tile(keys, document)
    start, stop = at_least_one_step(start, stop, document.q, SHAPE.group)
    for first_row in range(start, stop, SHAPE.step):
        queries = make_tile(first_row, document.q, SHAPE.step, SHAPE.group)
        q = load_tile(work.q, queries, SHAPE.qk_dim, SHAPE.slab)
        d_out = load_tile(work.d_out, queries, SHAPE.v_dim, SHAPE.slab)
        lse_at, delta_at = scratch_of(work, queries)
        minus_lse = tl.load(lse_at, mask=queries.in_document, other=0.0)
        delta = tl.load(delta_at, mask=queries.in_document, other=0.0)

        # These sums run over rows, so rows past the document's end must be masked as well.
        edge = is_edge(queries, keys, document, SHAPE.owned)
        edge |= first_row + SHAPE.step > document.q.length * SHAPE.group
        weights, d_products = differentiate_softmax(
            all_products(k, q), all_products(v, d_out),
            minus_lse, delta, queries, keys, edge, work, scoring, 1,
        )  # fmt: skip
        d_v = accumulate(d_v, weights, d_out)
        d_k = accumulate(d_k, d_products, q)
    return scaled(d_k, scoring.scale), d_v


@triton.jit
def query_gradients(
    work: Work, queries: Tile, scoring: Scoring, SHAPE: tl.constexpr, HAS_D_LSE: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """dQ, with the rows' LSE and delta."""
    document = work.document
    q = load_tile(work.q, queries, SHAPE.qk_dim, SHAPE.slab)
    d_out = load_tile(work.d_out, queries, SHAPE.v_dim, SHAPE.slab)
    lse = load_statistic(work.lse, queries)
    if SHAPE.short or recomputes_delta(document, SHAPE):
        delta = compute_delta(work, queries, d_out, SHAPE, HAS_D_LSE)
    else:
        delta = tl.load(scratch_of(work, queries)[1], mask=queries.in_document, other=0.0)
    d_q = zero_tile(SHAPE.owned, SHAPE.qk_dim, SHAPE.slab)

    start, stop = keys_of_tile(queries, document)
    start, stop = at_least_one_step(start, stop, document.kv, 1)
    for first_key in range(start, stop, SHAPE.dq_step):
        keys = make_tile(first_key, document.kv, SHAPE.dq_step, 1)
        k = load_tile(work.k, keys, SHAPE.qk_dim, SHAPE.slab)
        v = load_tile(work.v, keys, SHAPE.v_dim, SHAPE.slab)
        edge = is_edge(queries, keys, document, SHAPE.dq_step)
        _, d_products = differentiate_softmax(
            all_products(q, k), all_products(d_out, v),
            lse * -LOG2_E, delta, queries, keys, edge, work, scoring, 0,
        )  # fmt: skip
        d_q = accumulate(d_q, d_products, k)
    return scaled(d_q, scoring.scale), lse, delta


@triton.jit(do_not_specialize=["parts", "slot_count", *Pack._fields[1:]])
def attention_backward(
    q: Strided,
    k: Strided,
    v: Strided,
    d_out: Strided,
    out: tl.tensor,
    lse: tl.tensor,
    d_lse: tl.tensor,
    scratch: tl.tensor,  # [copies, kv_heads, tokens * group, 2]
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_sinks: tl.tensor,  # [heads, tokens]: each row's term of the sum
    slots: Slots,
    scoring: Scoring,
    parts: tl.int32,  # 1, or 1 + group to give phase 2 and each piece of phase 1 a program each
    slot_count: tl.int32,
    kv_heads: tl.int32,
    q_tokens: tl.int32,
    q_row_length: tl.int32,
    kv_tokens: tl.int32,
    kv_row_length: tl.int32,
    window_left: tl.int32,
    window_right: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    HAS_D_LSE: tl.constexpr = d_lse is not None
    CROSS: tl.constexpr = slots.kv_offsets is not None
    pack = Pack(
        slot_count, kv_heads, q_tokens, q_row_length, kv_tokens, kv_row_length,
        window_left, window_right,
    )  # fmt: skip
    part = tl.program_id(0) % parts
    program = tl.program_id(0) // parts
    kv_head = program % kv_heads
    slot, tile = find_tile(program // kv_heads, slots, pack, SHAPE.owned, 1, CROSS)
    document = load_document(slot, slots, pack)

    heads = kv_heads * SHAPE.group
    first_head = kv_head * SHAPE.group
    recomputes = recomputes_delta(document, SHAPE)
    copy = tl.where(recomputes, tile, 0).to(tl.int64)
    work = Work(
        document,
        first_head,
        open_input(q, document.q, q_row_length, first_head),
        open_input(k, document.kv, kv_row_length, kv_head),
        open_input(v, document.kv, kv_row_length, kv_head),
        open_contiguous(out, document.q, heads, first_head, SHAPE.v_dim),
        open_input(d_out, document.q, q_row_length, first_head),
        open_statistic(lse, document.q, q_tokens, first_head),
        open_statistic(d_lse if HAS_D_LSE else lse, document.q, q_tokens, first_head),
        scratch + ((copy * kv_heads + kv_head) * q_tokens + document.q.start) * (2 * SHAPE.group),
    )
    first_piece = tile * SHAPE.group + tl.maximum(part - 1, 0)
    stop_piece = tile * SHAPE.group + tl.where(parts == 1, SHAPE.group, part)
    stop_piece = tl.minimum(stop_piece, tl.cdiv(document.q.extent * SHAPE.group, SHAPE.owned))

    if ~in_size_class(document, SHAPE):
        if SHAPE.short and ~recomputes:
            first_row, stop_row = first_piece * SHAPE.owned, stop_piece * SHAPE.owned
            fill_scratch(work, first_row, stop_row, SHAPE, HAS_D_LSE)
        return

    # Next to phase 2, this would share addresses with its loop, and make that spill.
    if (part == 0) & recomputes:
        keys = make_tile(tile * SHAPE.owned, document.kv, SHAPE.owned, 1)
        start, stop = queries_of_tile(keys, document)
        stop = tl.where(start < stop, document.q.length, start)  # the last step may overshoot
        fill_scratch(work, start * SHAPE.group, stop * SHAPE.group, SHAPE, HAS_D_LSE)

    d_q_cursor = open_contiguous(d_q, document.q, heads, first_head, SHAPE.qk_dim)
    for piece in range(first_piece, stop_piece):
        queries = make_tile(piece * SHAPE.owned, document.q, SHAPE.owned, SHAPE.group)
        d_q_tile, q_lse, q_delta = query_gradients(work, queries, scoring, SHAPE, HAS_D_LSE)
        live = sees_a_key(queries, document)
        store_tile(d_q_cursor, queries, d_q_tile, live, SHAPE.qk_dim)
        if scoring.sinks is not None:
            sink = tl.load(scoring.sinks + first_head + queries.head)
            terms = tl.where(live, -tl.exp(sink - q_lse) * q_delta, 0.0)
            store_statistic(
                open_statistic(d_sinks, document.q, q_tokens, first_head), queries, terms
            )

    if (part == 0) & (tile * SHAPE.owned < document.kv.extent):
        keys = make_tile(tile * SHAPE.owned, document.kv, SHAPE.owned, 1)
        start, stop = queries_of_tile(keys, document)
        is_seen = start < stop
        tl.debug_barrier()  # for the scratch
        d_k_tile, d_v_tile = key_gradients(work, keys, scoring, SHAPE)
        d_k_cursor = open_contiguous(d_k, document.kv, kv_heads, kv_head, SHAPE.qk_dim)
        d_v_cursor = open_contiguous(d_v, document.kv, kv_heads, kv_head, SHAPE.v_dim)
        live_keys = keys.in_document & is_seen
        store_tile(d_k_cursor, keys, d_k_tile, live_keys, SHAPE.qk_dim)
        store_tile(d_v_cursor, keys, d_v_tile, live_keys, SHAPE.v_dim)
