"""Trees, a run at a time. packattn/tree.py says what a run is, and has the table's columns.

Within a run, positions follow the tokens. So a run and a segment make a pair of spans with one
diagonal, as in cross-attention, and the mainloops and masks of a document serve for it unchanged.

    A query tile walks up its path:           A key tile sweeps down its subtree:

        keys   a a a . . b b                     queries   a a a a b b b c c
        tile                 ^                      tile     ^
                 2nd     1st                                 1st   2nd   3rd

Only a window and ALiBi tell a subtree's runs apart. With neither, it is swept in one go.
"""

import triton
import triton.language as tl

from packattn import tree
from packattn.backends.triton.kernels.documents import clamp
from packattn.backends.triton.kernels.ranges import diagonal_key, tile_q_range
from packattn.backends.triton.kernels.records import (
    DkvSplit,
    DocumentInfo,
    PathCursor,
    ProblemSizes,
    SegmentSpan,
    Sweep,
    TileRows,
    VarlenParams,
)

COLUMNS = tl.constexpr(tree.COLUMNS)
BIDIRECTIONAL = tl.constexpr(tree.BIDIRECTIONAL)
POSITION = tl.constexpr(tree.POSITION)
RUN_START = tl.constexpr(tree.RUN_START)
RUN_PARENT = tl.constexpr(tree.RUN_PARENT)
NEXT_RUN = tl.constexpr(tree.NEXT_RUN)
SUBTREE_STOP = tl.constexpr(tree.SUBTREE_STOP)
TREE_TOKENS = tl.constexpr(tree.TREE_TOKENS)
SPLITS = tl.constexpr(tree.SPLITS)
SPLIT_KEYS_BEFORE = tl.constexpr(tree.SPLIT_KEYS_BEFORE)

MAX_SPLITS = tl.constexpr(64)  # one program adds them all


@triton.jit
def lookup(varlen: VarlenParams, segment: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(varlen.tree + segment.to(tl.int64) * COLUMNS + COLUMN)


@triton.jit
def subtree_seqlen(doc: DocumentInfo, varlen: VarlenParams, sizes: ProblemSizes) -> tl.tensor:
    return (
        clamp(lookup(varlen, doc.segment, SUBTREE_STOP), doc.q.start, sizes.total_q) - doc.q.start
    )


@triton.jit
def split_factor(kv_heads: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Fewer KV heads leave fewer key tiles to fill the GPU, so the table's splits are cut finer.

    The host calls this too, as `split_factor.fn`.
    """
    return min((kv_heads + 7) // kv_heads, GROUP)


@triton.jit
def subtree_splits(
    doc: DocumentInfo, varlen: VarlenParams, sizes: ProblemSizes, GROUP: tl.constexpr
) -> tl.tensor:
    """0 if the table has none, or if they would not fit the workspace, which takes bad offsets."""
    splits = lookup(varlen, doc.segment, SPLITS)
    fits = splits * doc.k.seqlen <= sizes.total_k - lookup(varlen, doc.segment, SPLIT_KEYS_BEFORE)
    return tl.where(fits, tl.minimum(splits * split_factor(sizes.kv_heads, GROUP), MAX_SPLITS), 0)


@triton.jit
def split_keys_before(
    segment: tl.tensor, varlen: VarlenParams, sizes: ProblemSizes, GROUP: tl.constexpr
) -> tl.tensor:
    """A bound on the keys in the earlier segments' splits, in whole tiles."""
    keys = tl.minimum(lookup(varlen, segment, SPLIT_KEYS_BEFORE), sizes.total_k)
    return keys * split_factor(sizes.kv_heads, GROUP)


@triton.jit
def pair_spans(
    doc: DocumentInfo,
    q: SegmentSpan,
    k: SegmentSpan,
    diagonal: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
) -> DocumentInfo:
    """Queries and keys of one path, under the mask of the segment `doc`."""
    is_bidirectional = lookup(varlen, doc.segment, BIDIRECTIONAL) != 0
    return DocumentInfo(
        segment=doc.segment,
        q=q,
        k=k,
        diagonal=diagonal,
        window_left=tl.minimum(sizes.window_left, sizes.total_q),
        window_right=tl.where(is_bidirectional, doc.window_right, 0),
        dropout_key=k.start,
    )


@triton.jit
def start_of_walk(doc: DocumentInfo) -> PathCursor:
    """The walk takes at least this step. ranges.py says why `ptxas` has to know."""
    tl.assume(doc.segment >= 0)
    return PathCursor(doc.segment, doc.q.start + doc.q.seqlen, -doc.q.seqlen)


@triton.jit
def walk_up(
    at: PathCursor, queries: TileRows, doc: DocumentInfo, varlen: VarlenParams, sizes: ProblemSizes
) -> tuple[DocumentInfo, PathCursor]:
    """The keys of the run that ends `at`, and where the next ends, if the tile sees any of it."""
    start = tl.minimum(lookup(varlen, at.segment, RUN_START), at.stop)
    keys = SegmentSpan(start, at.stop - start, at.stop - start)
    run = pair_spans(doc, doc.q, keys, at.keys_after + keys.seqlen, varlen, sizes)
    parent = lookup(varlen, at.segment, RUN_PARENT)
    stop = clamp(tl.load(varlen.cu_seqlens_q + parent + 1), 0, sizes.total_k)
    sees_more = diagonal_key(queries.first_token, run) < run.window_left
    return run, PathCursor(tl.where(sees_more, parent, -1), stop, run.diagonal)


@triton.jit
def load_subtree(doc: DocumentInfo, varlen: VarlenParams, sizes: ProblemSizes) -> DocumentInfo:
    """A segment's keys, and its whole subtree's queries as if they were one run."""
    seqlen = subtree_seqlen(doc, varlen, sizes)
    queries = SegmentSpan(doc.q.start, seqlen, seqlen)
    return pair_spans(doc, queries, doc.k, 0, varlen, sizes)  # type: ignore[no-any-return]


@triton.jit
def subtree_q_range(
    keys: TileRows, subtree: DocumentInfo, varlen: VarlenParams
) -> tuple[tl.tensor, tl.tensor]:
    """It holds every query that sees a key. Past a fork, each branch has some that do."""
    start, stop = tile_q_range(keys, subtree)
    run_stop = tl.load(varlen.cu_seqlens_q + lookup(varlen, subtree.segment, NEXT_RUN))
    forks = run_stop - subtree.q.start < subtree.q.seqlen
    return start, tl.where(forks & (stop > subtree.k.seqlen), subtree.q.seqlen, stop)


@triton.jit
def run_of(sweep: Sweep, subtree: DocumentInfo) -> DocumentInfo:
    """`subtree`, cut off at the end of the sweep's run, and on that run's diagonal."""
    return DocumentInfo(
        segment=subtree.segment,
        q=SegmentSpan(subtree.q.start, sweep.stop, sweep.stop),
        k=subtree.k,
        diagonal=sweep.diagonal,
        window_left=subtree.window_left,
        window_right=subtree.window_right,
        dropout_key=subtree.dropout_key,
    )


@triton.jit
def find_sweep(
    segment: tl.tensor,
    keys: TileRows,
    split: DkvSplit,
    subtree: DocumentInfo,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    HAS_ALIBI: tl.constexpr,
) -> Sweep:
    """The split's part of the first run from `segment` on that has one, or else no steps.

    Tiles of queries start afresh in each run, and belong to the split that holds their first row.
    """
    STEP: tl.constexpr = CONFIG.block_m_dkv
    origin, seqlen = subtree.q.start, subtree.q.seqlen
    first_position = lookup(varlen, subtree.segment, POSITION)
    by_run = HAS_ALIBI or subtree.window_left < seqlen
    split_stop = tl.minimum(split.first_row + split.steps * STEP, seqlen * CONFIG.group)

    zero = tl.zeros_like(segment)
    run_start = clamp(tl.load(varlen.cu_seqlens_q + segment) - origin, 0, seqlen)
    sweep = Sweep(next_segment=segment, stop=run_start, diagonal=zero, first_row=zero, steps=zero)
    while (sweep.steps <= 0) & (sweep.stop * CONFIG.group < split_stop):
        run_start = sweep.stop
        diagonal = lookup(varlen, sweep.next_segment, POSITION) - first_position - run_start
        after = tl.where(by_run, lookup(varlen, sweep.next_segment, NEXT_RUN), sizes.num_segments)
        run_stop = clamp(tl.load(varlen.cu_seqlens_q + after) - origin, run_start + 1, seqlen)
        start, stop = tile_q_range(keys, run_of(Sweep(after, run_stop, diagonal, 0, 0), subtree))
        first_row = tl.maximum(start, run_start) * CONFIG.group
        first_row += tl.cdiv(tl.maximum(split.first_row - first_row, 0), STEP) * STEP
        rows = tl.minimum(tl.maximum(stop, 0) * CONFIG.group, split_stop) - first_row
        sweep = Sweep(after, run_stop, diagonal, first_row, tl.cdiv(tl.maximum(rows, 0), STEP))
    return sweep
