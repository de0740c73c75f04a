"""The forward kernel: online softmax over one document's keys.

A program owns `SHAPE.owned` rows of one document and one key head. The group's query heads are
folded into those rows, so a short document fills the tile and K and V load once for the group.
"""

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
    sees_a_key,
)
from packattn.backends.triton.kernels.memory import (
    open_contiguous,
    open_input,
    open_statistic,
    store_statistic,
)
from packattn.backends.triton.kernels.records import Pack, Scoring, Slots, Strided
from packattn.backends.triton.kernels.scores import LN_2, LOG2_E, dropout_gain, masked, to_scores
from packattn.backends.triton.kernels.slabs import (
    accumulate,
    all_products,
    load_tile,
    scaled,
    store_tile,
    zero_tile,
)


@triton.jit(do_not_specialize=["slot_count", *Pack._fields[1:]])
def attention_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    out: tl.tensor,
    lse: tl.tensor,
    slots: Slots,
    scoring: Scoring,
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
    pack = Pack(
        slot_count, kv_heads, q_tokens, q_row_length, kv_tokens, kv_row_length,
        window_left, window_right,
    )  # fmt: skip
    # Blocks start in order. Counting down starts a causal document's costliest tiles first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % kv_heads
    first_head = kv_head * SHAPE.group
    slot, tile = find_tile(program // kv_heads, slots, pack, SHAPE.owned, SHAPE.group, False)
    document = load_document(slot, slots, pack)
    first_row = tile * SHAPE.owned
    if ~in_size_class(document, SHAPE) | (first_row >= document.q.extent * SHAPE.group):
        return

    queries = make_tile(first_row, document.q, SHAPE.owned, SHAPE.group)
    q_cursor = open_input(q, document.q, q_row_length, first_head)
    k_cursor = open_input(k, document.kv, kv_row_length, kv_head)
    v_cursor = open_input(v, document.kv, kv_row_length, kv_head)
    q_tile = load_tile(q_cursor, queries, SHAPE.qk_dim, SHAPE.slab)

    peak = tl.full([SHAPE.owned], float("-inf"), tl.float32)
    mass = tl.full([SHAPE.owned], 0.0, tl.float32)  # Triton 3.6 refuses this shape in tl.zeros
    total = zero_tile(SHAPE.owned, SHAPE.v_dim, SHAPE.slab)
    if scoring.sinks is not None:  # a sink is one more key, whose value is 0
        peak = tl.load(scoring.sinks + first_head + queries.head) * LOG2_E
        mass += 1.0

    start, stop = keys_of_tile(queries, document)
    start, stop = at_least_one_step(start, stop, document.kv, 1)
    for first_key in range(start, stop, SHAPE.step):
        keys = make_tile(first_key, document.kv, SHAPE.step, 1)
        k_tile = load_tile(k_cursor, keys, SHAPE.qk_dim, SHAPE.slab)
        products = all_products(q_tile, k_tile)
        scores, _ = to_scores(products, queries, keys, document, first_head, scoring, 0)
        edge = is_edge(queries, keys, document, SHAPE.step)
        scores = masked(scores, tl.zeros_like(peak), edge, queries, keys, document, 0)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # no key seen yet
        weights = tl.exp2(scores - shift[:, None])
        decay = tl.exp2(peak - shift)
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak

        if scoring.seed is not None:
            weights *= dropout_gain(queries, keys, document, first_head, scoring, 0)
        v_tile = load_tile(v_cursor, keys, SHAPE.v_dim, SHAPE.slab)
        total = accumulate(scaled(total, decay[:, None]), weights, v_tile)

    live = sees_a_key(queries, document)
    mass = tl.where(live, mass, 1.0)
    out_cursor = open_contiguous(out, document.q, kv_heads * SHAPE.group, first_head, SHAPE.v_dim)
    store_tile(out_cursor, queries, scaled(total, 1 / mass[:, None]), live, SHAPE.v_dim)
    row_lse = tl.where(live, (peak + tl.log2(mass)) * LN_2, float("-inf"))
    store_statistic(open_statistic(lse, document.q, q_tokens, first_head), queries, row_lse)
