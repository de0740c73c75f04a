"""The tile scheduler: how a program finds its document, its KV head and its tile.

A segment of `rows` query rows has `cdiv(rows, block_m)` tiles for each KV head. So the segments
before `s` have at most `rows before s // block_m + s`. That bound rises with `s`, and at the last
segment it sizes the grid for any `cu_seqlens`, which the host need not read. A slot of the grid is
`kv_heads` consecutive programs.

Segments are scheduled in batches of 32. A search over the bound finds a program's batch. Within a
batch tiles are counted exactly, and the longest segment goes first, so that a launch ends on light
work. Of trees the largest goes first, and within it the largest subtree. The spare programs come
last, and exit.

    cu_seqlens   0, 70, 75, 200             block_m = 64, two KV heads
    segment      0 0 0 0 2 2 2 2 1 1 . . . .
    KV head      0 0 1 1 0 0 1 1 0 1        one head to a section
    tile         0 1 0 1 0 1 0 1 0 0

None of this changes a bit of any result, so it may depend on the pack.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.documents import clamp, load_document, longer_seqlen
from packattn.backends.triton.kernels.records import (
    DocumentInfo,
    ProblemSizes,
    SegmentBatch,
    VarlenParams,
    WorkRange,
)
from packattn.backends.triton.kernels.trees import (
    TREE_TOKENS,
    lookup,
    split_keys_before,
    subtree_seqlen,
    subtree_splits,
)

LANES = tl.constexpr(32)  # of a warp: the probes of a search, and the segments in a batch


@triton.jit
def count_tiles(
    doc: DocumentInfo,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    COUNT_KEYS: tl.constexpr,
) -> tl.tensor:
    """With `COUNT_KEYS`, a segment gets enough tiles for its keys as well as for its queries."""
    rows = doc.q.seqlen_padded * CONFIG.group
    if COUNT_KEYS:
        rows += doc.k.seqlen_padded
    if CONFIG.min_seqlen is not None:
        rows = tl.where(longer_seqlen(doc) >= CONFIG.min_seqlen, rows, 0)
    if CONFIG.max_seqlen is not None:
        rows = tl.where(longer_seqlen(doc) <= CONFIG.max_seqlen, rows, 0)
    tiles = tl.cdiv(rows, CONFIG.block_m)
    if varlen.tree is not None and CONFIG.can_split:
        n_blocks = tl.cdiv(doc.k.seqlen, CONFIG.block_n_dkv)
        tiles = tl.maximum(tiles, n_blocks * subtree_splits(doc, varlen, sizes, CONFIG.group))
    return tiles


@triton.jit
def slots_before(
    segment: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    COUNT_KEYS: tl.constexpr,
) -> tl.tensor:
    """An upper bound on the sum of `count_tiles` over the earlier segments."""
    rows = clamp(tl.load(varlen.cu_seqlens_q + segment), 0, sizes.total_q) * CONFIG.group
    if COUNT_KEYS:
        rows += clamp(tl.load(varlen.cu_seqlens_k + segment), 0, sizes.total_k)
    if varlen.tree is not None and CONFIG.can_split:
        rows += split_keys_before(segment, varlen, sizes, CONFIG.group)
    return rows // CONFIG.block_m + segment


@triton.jit
def probe(low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One round of a 32-way search in `low < x <= high`: where to look, and the stride."""
    stride = tl.cdiv(high - low, LANES)
    return tl.minimum(low + (1 + tl.arange(0, LANES)) * stride, high), stride


@triton.jit
def find_segment(token: tl.tensor, varlen: VarlenParams, sizes: ProblemSizes) -> tl.tensor:
    """The segment that holds a query token."""
    low = tl.zeros_like(token)
    high = sizes.num_segments
    while low < high:
        probes, stride = probe(low, high)
        low = tl.max(tl.where(tl.load(varlen.cu_seqlens_q + probes) <= token, probes, low), 0)
        high = tl.minimum(low + stride - 1, high)
    return low


@triton.jit
def find_batch(
    varlen: VarlenParams, sizes: ProblemSizes, CONFIG: tl.constexpr, COUNT_KEYS: tl.constexpr
) -> SegmentBatch:
    """The search takes one round of loads for 1,000 segments, and two for 32,000.

    The last batch is whole, since its order decides how the launch ends. So the first batch may
    start below segment 0.
    """
    slot = tl.program_id(0) // sizes.kv_heads
    origin = sizes.num_segments % LANES + 1 - LANES
    last = sizes.num_segments // LANES
    low, high, first_slot = tl.zeros_like(slot), last, tl.zeros_like(slot)
    while low < high:
        probes, stride = probe(low, high)
        starts = slots_before(origin + probes * LANES, varlen, sizes, CONFIG, COUNT_KEYS)
        low = tl.max(tl.where(starts <= slot, probes, low), 0)
        first_slot = tl.max(tl.where(starts <= slot, starts, first_slot), 0)
        high = tl.minimum(low + stride - 1, high)

    segments = origin + low * LANES + tl.arange(0, LANES)
    docs = load_document(tl.maximum(segments, 0), varlen, sizes)
    tiles = tl.where(segments >= 0, count_tiles(docs, varlen, sizes, CONFIG, COUNT_KEYS), 0)
    priority = tiles
    if varlen.tree is not None:  # a tree stays together, so that its segments meet in L2
        priority = lookup(varlen, docs.segment, TREE_TOKENS).to(tl.int64) << 32
        priority += subtree_seqlen(docs, varlen, sizes)
    return SegmentBatch(docs, tiles, priority, first_slot, low == last)


@triton.jit
def sum_over_earlier(values: tl.tensor, batch: SegmentBatch) -> tl.tensor:
    """A segment runs earlier than another by its priority, and then by its lower index."""
    lane = tl.arange(0, LANES)
    priority = batch.priority
    is_earlier = priority[:, None] + (lane[:, None] < lane[None, :]) > priority[None, :]
    return tl.sum(tl.where(is_earlier, values[:, None], 0), 0)


@triton.jit
def pick_range(
    batch: SegmentBatch,
    first_slots: tl.tensor,
    first_tiles: tl.tensor,
    num_tiles: tl.tensor,
    kv_heads: tl.tensor,
) -> WorkRange:
    """Each segment offers one range of tiles, at `first_slots` within the batch."""
    index = tl.program_id(0) - (batch.first_slot + first_slots) * kv_heads
    is_mine = (index >= 0) & (index < num_tiles * kv_heads)
    return WorkRange(
        segment=tl.max(tl.where(is_mine, batch.docs.segment, 0), 0),
        first_tile=tl.max(tl.where(is_mine, first_tiles, 0), 0),
        num_tiles=tl.max(tl.where(is_mine, num_tiles, 0), 0),
        index=tl.max(tl.where(is_mine, index, 0), 0),
    )


@triton.jit
def longest_first(batch: SegmentBatch, kv_heads: tl.tensor) -> WorkRange:
    starts = sum_over_earlier(batch.tiles, batch)
    return pick_range(batch, starts, 0, batch.tiles, kv_heads)  # type: ignore[no-any-return]


@triton.jit
def heavy_tiles_first(
    batch: SegmentBatch, heavy: tl.tensor, tail_programs: tl.tensor, kv_heads: tl.tensor
) -> WorkRange:
    """`longest_first`, for segments whose first `heavy` tiles cost far more than the rest.

    The segments in the launch's last `tail_programs` run all their heavy tiles before any light
    one. Earlier segments stay whole, so that their tiles meet in L2.
    """
    starts = sum_over_earlier(batch.tiles, batch)
    in_tail = batch.is_last & ((tl.sum(batch.tiles, 0) - starts) * kv_heads <= tail_programs)
    deferred = tl.where(in_tail, tl.maximum(batch.tiles - heavy, 0), 0)
    prompt = batch.tiles - deferred
    prompt_starts = sum_over_earlier(prompt, batch)
    prompt_slots = tl.sum(prompt, 0)
    is_deferred = tl.program_id(0) // kv_heads - batch.first_slot >= prompt_slots
    return pick_range(  # type: ignore[no-any-return]
        batch,
        first_slots=tl.where(is_deferred, prompt_slots + starts - prompt_starts, prompt_starts),
        first_tiles=tl.where(is_deferred, prompt, 0),
        num_tiles=tl.where(is_deferred, deferred, prompt),
        kv_heads=kv_heads,
    )


@triton.jit
def head_and_tile(
    work: WorkRange, section_heads: tl.tensor, kv_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """KV heads run in sections that fit L2. Within one, each tile runs for all of its heads.

    Heads are counted from the range's end, so that the last section is whole.
    """
    section_heads = clamp(section_heads, 1, kv_heads)
    from_end = work.num_tiles * kv_heads - 1 - work.index
    later_heads = from_end // (section_heads * work.num_tiles) * section_heads
    heads = tl.minimum(section_heads, kv_heads - later_heads)
    from_end -= later_heads * work.num_tiles
    kv_head = kv_heads - 1 - later_heads - from_end % heads
    return kv_head, work.first_tile + work.num_tiles - 1 - from_end // heads
