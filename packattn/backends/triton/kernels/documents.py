"""How a program finds its document, and which keys a query sees.

Slot `s` gets the tiles from `offsets[s] // tile + s` on. That sequence rises, and leaves each slot
enough tiles wherever it starts. So `tokens // tile + slots + 1` tiles cover any offsets, and the
host sizes the grid without reading them. The padding after the last offset is one more slot.

    offsets   0         70  75             200      tile = 64, 230 tokens
    tiles     0    1    2   3    4    5    6        tile 5 finds nothing to do
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import Document, Pack, Slots, Span, Tile

PROBES = tl.constexpr(32)  # one for each lane, so the search needs no barrier


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def first_tile(
    slot: tl.tensor,
    slots: Slots,
    pack: Pack,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    WITH_KEYS: tl.constexpr,
) -> tl.tensor:
    rows = clamp(tl.load(slots.q_offsets + slot), 0, pack.q_tokens) * GROUP
    if WITH_KEYS:
        rows += clamp(tl.load(slots.kv_offsets + slot), 0, pack.kv_tokens)
    return rows // SIZE + slot


@triton.jit
def find_tile(
    index: tl.tensor,
    slots: Slots,
    pack: Pack,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    WITH_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The slot that owns tile `index` of the grid, and the tile's number within that slot.

    A 32-way search: two rounds of loads for 1,000 documents, three for 32,000.
    """
    low = tl.zeros_like(index)
    high = tl.minimum(pack.slots, index)
    while low < high:
        step = tl.cdiv(high - low, PROBES)
        probes = tl.minimum(low + (1 + tl.arange(0, PROBES)) * step, high)
        reached = first_tile(probes, slots, pack, SIZE, GROUP, WITH_KEYS) <= index
        low = tl.max(tl.where(reached, probes, low), 0)
        high = tl.minimum(low + step - 1, high)
    return low, tl.maximum(index - first_tile(low, slots, pack, SIZE, GROUP, WITH_KEYS), 0)


@triton.jit
def load_span(
    offsets: tl.tensor,
    used: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
) -> Span:
    """Whatever the offsets hold, the span lies in the tensor and its document in one row."""
    is_tail = slot == slots
    start = clamp(tl.load(offsets + slot), 0, tokens)
    extent = clamp(tl.load(offsets + slot + 1, mask=~is_tail, other=tokens), start, tokens) - start
    length = tl.where(is_tail, 0, tl.minimum(extent, row_length - start % row_length))
    has_count = ~is_tail & (used.to(tl.int64) != offsets.to(tl.int64))
    length = clamp(tl.load(used + slot, mask=has_count, other=length), 0, length)
    return Span(start, length, extent)


@triton.jit
def load_document(slot: tl.tensor, slots: Slots, pack: Pack) -> Document:
    q = load_span(slots.q_offsets, slots.q_used, slot, pack.slots, pack.q_tokens, pack.q_row_length)
    if slots.kv_offsets is None:
        kv = q
    else:
        kv = load_span(
            slots.kv_offsets, slots.kv_used, slot, pack.slots, pack.kv_tokens, pack.kv_row_length
        )
    left = tl.minimum(pack.window_left, kv.length)
    right = tl.minimum(pack.window_right, q.length)
    return Document(slot, q, kv, left, right)


@triton.jit
def size_of(document: Document) -> tl.tensor:
    return tl.maximum(document.q.length, document.kv.length)


@triton.jit
def in_size_class(document: Document, SHAPE: tl.constexpr) -> tl.tensor:
    return (size_of(document) <= SHAPE.short_limit) == SHAPE.short


@triton.jit
def make_tile(first_row: tl.tensor, span: Span, SIZE: tl.constexpr, GROUP: tl.constexpr) -> Tile:
    row = tl.arange(0, SIZE)
    # Where tiles hold whole tokens, the rows' offsets are constants that leave the inner loop.
    folded = row if SIZE % GROUP == 0 else row + first_row % GROUP
    return Tile(
        GROUP,
        first_row,
        first_row // GROUP,
        tl.minimum((first_row + SIZE - 1) // GROUP, span.length - 1),
        folded // GROUP,
        folded % GROUP,
        row < span.length * GROUP - first_row,
        row < span.extent * GROUP - first_row,
    )


@triton.jit
def position_of(query: tl.tensor, document: Document) -> tl.tensor:
    """Where a query stands among the keys. The last query stands at the last key."""
    return query + (document.kv.length - document.q.length)


@triton.jit
def keys_seen(
    first_query: tl.tensor, last_query: tl.tensor, document: Document
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of keys that at least one of these queries sees."""
    start = tl.maximum(position_of(first_query, document) - document.left, 0)
    stop = tl.minimum(position_of(last_query, document) + document.right + 1, document.kv.length)
    return start, stop


@triton.jit
def queries_seeing(
    first_key: tl.tensor, last_key: tl.tensor, document: Document
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of queries that see at least one of these keys."""
    shift = position_of(0, document)
    start = tl.maximum(first_key - shift - document.right, 0)
    stop = tl.minimum(last_key - shift + document.left + 1, document.q.length)
    return start, stop


@triton.jit
def queries_of_tile(keys: Tile, document: Document) -> tuple[tl.tensor, tl.tensor]:
    start, stop = queries_seeing(keys.first_token, keys.last_token, document)
    return start, tl.where(keys.first_token <= keys.last_token, stop, start)


@triton.jit
def keys_of_tile(queries: Tile, document: Document) -> tuple[tl.tensor, tl.tensor]:
    start, stop = keys_seen(queries.first_token, queries.last_token, document)
    return start, tl.where(queries.first_token <= queries.last_token, stop, start)


@triton.jit
def at_least_one_step(
    start: tl.tensor, stop: tl.tensor, span: Span, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loop bounds, in rows, for a range of tokens. An empty one gets a step past the document.

    That step loads nothing, and the caller stores zeros in place of its result. It is there because
    `ptxas` serialises every `wgmma` in a kernel where a path leads around a pipelined loop.
    """
    first_row = tl.where(start < stop, start, span.length) * GROUP
    stop_row = tl.where(start < stop, stop * GROUP, first_row + 1)
    tl.assume(first_row < stop_row)
    return first_row, stop_row


@triton.jit
def keys_of_rows(queries: Tile, document: Document) -> tuple[tl.tensor, tl.tensor]:
    """Each row's own range of keys. It is empty for a row past the document's end."""
    query = queries.first_token + queries.token
    start, stop = keys_seen(query, query, document)
    return start, tl.where(queries.in_document, stop, 0)


@triton.jit
def sees_a_key(queries: Tile, document: Document) -> tl.tensor:
    start, stop = keys_of_rows(queries, document)
    return start < stop


@triton.jit
def is_edge(queries: Tile, keys: Tile, document: Document, KEYS: tl.constexpr) -> tl.tensor:
    """Whether some query of the document in this tile does not see all `KEYS` keys."""
    start, stop = keys_seen(queries.last_token, queries.first_token, document)
    return (keys.first_token < start) | (keys.first_token + KEYS > stop)
