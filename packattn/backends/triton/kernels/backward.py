"""The backward kernel: no floating-point atomics, and no float32 `dq_accum`.

It has the forward's grid. The program for tile `t` of one document and one KV head computes:

    1. dQ of one tile of query rows.
    2. dK and dV of key tile `t`, summed over the group's heads, or a split of that sum. With GQA a
       document has fewer key tiles than query tiles, so only its first programs have this part.

Separate loops keep the accumulators of dQ and of dK/dV from competing for registers. The dK/dV loop
needs every register of a thread, so it comes last, when nothing else is live.

In a tree, a segment takes the document's place. Its dQ sums over its path, and its dK and dV over
its subtree.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.chunks import load_tile, store_tile
from packattn.backends.triton.kernels.delta import (
    compute_delta,
    delta_inputs,
    delta_is_inline,
    fill_row_stats,
    row_stats_ptrs,
    save_row_stats,
)
from packattn.backends.triton.kernels.documents import load_document
from packattn.backends.triton.kernels.gradients import compute_dkv, compute_dq
from packattn.backends.triton.kernels.memory import (
    load_row_stats,
    store_row_stats,
    tile_rows,
    view_contiguous,
    view_input,
    view_row_stats,
)
from packattn.backends.triton.kernels.ranges import sees_a_key
from packattn.backends.triton.kernels.records import (
    BackwardInputs,
    BackwardSchedule,
    ByteStrides,
    DeltaInputs,
    DkvSplit,
    ProblemSizes,
    ScoreParams,
    VarlenParams,
)
from packattn.backends.triton.kernels.scheduler import (
    count_tiles,
    find_batch,
    head_and_tile,
    heavy_tiles_first,
)
from packattn.backends.triton.kernels.scores import LOG2_E
from packattn.backends.triton.kernels.splits import (
    count_splits,
    find_split,
    store_split,
    sum_splits,
)
from packattn.backends.triton.kernels.workspace import (
    SPLITS_ARRIVED,
    STATS_STORED,
    counter_ptr,
    row_stats_ptr,
    signal,
    view_key_gradient,
)


@triton.jit
def query_part(
    m_block: tl.tensor,
    inputs: BackwardInputs,
    for_delta: DeltaInputs,
    is_inline: tl.tensor,
    workspace: tl.tensor,
    dq: tl.tensor,
    dsinks: tl.tensor,
    varlen: VarlenParams,
    scoring: ScoreParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> None:
    """One query tile's dQ and sinks' gradient, and its row stats if those are inline."""
    GROUP: tl.constexpr = CONFIG.group
    doc, first_head = inputs.doc, inputs.first_head
    queries = tile_rows(m_block * CONFIG.block_m, doc.q, CONFIG.block_m, GROUP)
    q = load_tile(inputs.q, queries, CONFIG.head_dim, CONFIG.block_d)
    do = load_tile(inputs.do, queries, CONFIG.head_dim_v, CONFIG.block_d)
    lse = load_row_stats(for_delta.lse, queries)
    stats = row_stats_ptr(workspace, 0, inputs.kv_head, doc.q.start, sizes, GROUP)
    if is_inline:
        delta = compute_delta(for_delta, queries, do, CONFIG, HAS_DLSE)
        if CONFIG.can_signal and queries.first_token < doc.q.seqlen:
            save_row_stats(stats, queries, lse, delta)
            stored = counter_ptr(workspace, STATS_STORED, inputs.kv_head, doc.q.start, sizes)
            signal(stored, "release")
    else:
        delta = tl.load(row_stats_ptrs(stats, queries)[1], mask=queries.in_document, other=0.0)

    dq_tile = compute_dq(
        inputs, queries, q, do, lse * -LOG2_E, delta, varlen, scoring, sizes, CONFIG
    )
    valid = sees_a_key(queries, doc)
    dq_view = view_contiguous(dq, doc.q, sizes.kv_heads * GROUP, first_head, CONFIG.head_dim)
    store_tile(dq_view, queries, dq_tile, valid, CONFIG.head_dim)
    if scoring.sinks is not None:
        sink = tl.load(scoring.sinks + first_head + queries.head)
        dsink = tl.where(valid, -tl.exp(sink - lse) * delta, 0.0)
        store_row_stats(view_row_stats(dsinks, doc.q, sizes.total_q, first_head), queries, dsink)


@triton.jit
def find_row_stats(
    split: DkvSplit,
    inputs: BackwardInputs,
    for_delta: DeltaInputs,
    is_inline: tl.tensor,
    workspace: tl.tensor,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    HAS_DLSE: tl.constexpr,
) -> tl.tensor:
    """The shared copy if it is complete, or else the key tile's own, filled in for this split."""
    span = inputs.doc.q
    is_private = is_inline & (split.steps > 0)
    if CONFIG.can_signal and is_private:
        stored = counter_ptr(workspace, STATS_STORED, inputs.kv_head, span.start, sizes)
        tiles = tl.cdiv(span.seqlen * CONFIG.group, CONFIG.block_m)
        is_private = tl.atomic_max(stored, 0, sem="acquire", scope="gpu") < tiles  # only reads
    copy = tl.where(is_private, 1 + split.n_block, 0)
    stats = row_stats_ptr(workspace, copy, inputs.kv_head, span.start, sizes, CONFIG.group)
    if is_private:
        fill_row_stats(stats, for_delta, span, split.first_row, split.steps, CONFIG, HAS_DLSE)
    tl.debug_barrier()  # other threads wrote the stats, or acquired them
    return stats


@triton.jit
def key_part(
    split: DkvSplit,
    inputs: BackwardInputs,
    stats: tl.tensor,
    workspace: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    max_splits: tl.tensor,
    varlen: VarlenParams,
    scoring: ScoreParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
) -> None:
    """One split of a key tile's dK and dV, and the sum of all its splits if this one is last."""
    span, kv_head = inputs.doc.k, inputs.kv_head
    keys = tile_rows(split.n_block * CONFIG.block_n_dkv, span, CONFIG.block_n_dkv, GROUP=1)
    dk_tile, dv_tile = compute_dkv(
        inputs, keys, split, stats, varlen, scoring, sizes, CONFIG,
        WITH_DK=not CONFIG.separate_dk_dv, WITH_DV=True,
    )  # fmt: skip
    # Read again, or the masks and addresses of K's loads would hold registers through the loop.
    doc = load_document(inputs.doc.segment, varlen, sizes)
    span = doc.k
    keys = tile_rows(split.n_block * CONFIG.block_n_dkv, span, CONFIG.block_n_dkv, GROUP=1)
    to_dv = view_key_gradient(
        dv, workspace, doc, kv_head, max_splits, varlen, sizes, CONFIG, IS_DV=True
    )
    store_split(to_dv, keys, dv_tile, split, CONFIG.head_dim_v, CONFIG)
    if CONFIG.separate_dk_dv:
        dk_tile, _ = compute_dkv(
            inputs, keys, split, stats, varlen, scoring, sizes, CONFIG, WITH_DK=True, WITH_DV=False
        )
    to_dk = view_key_gradient(
        dk, workspace, doc, kv_head, max_splits, varlen, sizes, CONFIG, IS_DV=False
    )
    store_split(to_dk, keys, dk_tile, split, CONFIG.head_dim, CONFIG)

    if CONFIG.can_split and split.count > 1:
        first_key = span.start + keys.first_token
        arrived = counter_ptr(workspace, SPLITS_ARRIVED, kv_head, first_key, sizes)
        if signal(arrived, "acq_rel") == split.count - 1:
            sum_splits(to_dk, keys, split, CONFIG.head_dim, CONFIG)
            sum_splits(to_dv, keys, split, CONFIG.head_dim_v, CONFIG)


@triton.jit(do_not_specialize=[*BackwardSchedule._fields, *ProblemSizes._fields])
def attention_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    do: tl.tensor,
    out: tl.tensor,  # [total_q, heads, head_dim_v]
    lse: tl.tensor,  # [heads, total_q]
    dlse: tl.tensor,  # likewise, or None
    workspace: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dsinks: tl.tensor,  # [heads, total_q], which the host sums over tokens
    varlen: VarlenParams,
    scoring: ScoreParams,
    q_strides: ByteStrides,
    k_strides: ByteStrides,
    v_strides: ByteStrides,
    do_strides: ByteStrides,
    cache_tiles: tl.int32,
    max_inline_seqlen: tl.int32,
    max_splits: tl.int32,
    min_split_rows: tl.int32,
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
    HAS_DLSE: tl.constexpr = dlse is not None
    IS_CROSS: tl.constexpr = varlen.cu_seqlens_k is not None
    IS_TREE: tl.constexpr = varlen.tree is not None
    tl.static_assert(CONFIG.block_m == CONFIG.block_n_dkv)
    schedule = BackwardSchedule(cache_tiles, max_inline_seqlen, max_splits, min_split_rows)
    sizes = ProblemSizes(
        num_segments=num_segments, kv_heads=kv_heads,
        total_q=total_q, row_length_q=row_length_q, total_k=total_k, row_length_k=row_length_k,
        window_left=window_left, window_right=window_right,
    )  # fmt: skip
    batch = find_batch(varlen, sizes, CONFIG, COUNT_KEYS=IS_CROSS)
    batch_blocks, batch_splits = count_splits(batch.docs, varlen, sizes, schedule, CONFIG)
    work = heavy_tiles_first(batch, batch_blocks * batch_splits, cache_tiles, kv_heads)
    if work.num_tiles == 0:
        return
    doc = load_document(work.segment, varlen, sizes)
    num_tiles = count_tiles(doc, varlen, sizes, CONFIG, COUNT_KEYS=IS_CROSS)
    # With an inline delta, a head's programs start together.
    is_inline = False if IS_TREE else delta_is_inline(doc, max_inline_seqlen)
    section_heads = tl.where(is_inline, 1, cache_tiles // tl.maximum(num_tiles, 1))
    kv_head, tile = head_and_tile(work, section_heads, kv_heads)

    first_head = kv_head * CONFIG.group
    for_delta = delta_inputs(out, do, do_strides, lse, dlse, doc.q, first_head, sizes, CONFIG)
    inputs = BackwardInputs(
        doc=doc,
        kv_head=kv_head,
        first_head=first_head,
        q=view_input(q, q_strides, doc.q, row_length_q, first_head),
        k=view_input(k, k_strides, doc.k, row_length_k, kv_head),
        v=view_input(v, v_strides, doc.k, row_length_k, kv_head),
        do=for_delta.do,
    )

    # Under a causal mask, the programs with a key part get the cheapest query tiles. The others go
    # from the costliest down.
    n_blocks, splits = count_splits(doc, varlen, sizes, schedule, CONFIG)
    heavy = n_blocks * splits
    m_block = tl.where(tile < heavy, tile, num_tiles - 1 - (tile - heavy))
    if not (IS_CROSS or IS_TREE) or m_block * CONFIG.block_m < doc.q.seqlen_padded * CONFIG.group:
        query_part(
            m_block, inputs, for_delta, is_inline, workspace, dq, dsinks, varlen, scoring, sizes,
            CONFIG, HAS_DLSE,
        )  # fmt: skip

    split = find_split(tile, doc, n_blocks, splits, varlen, sizes, CONFIG)
    if split.index < split.count:
        stats = find_row_stats(
            split, inputs, for_delta, is_inline, workspace, sizes, CONFIG, HAS_DLSE
        )
        key_part(
            split, inputs, stats, workspace, dk, dv, max_splits, varlen, scoring, sizes, CONFIG
        )
