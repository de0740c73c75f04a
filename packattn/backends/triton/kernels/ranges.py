"""Which keys a query sees: the KV range of a query tile, and the Q range of a key tile.

Queries and keys are counted in tokens, from their document's start.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.records import DocumentInfo, TileRows


@triton.jit
def diagonal_key(query: tl.tensor, doc: DocumentInfo) -> tl.tensor:
    """The key that has a query's position."""
    return query + doc.diagonal


@triton.jit
def kv_range(
    first_query: tl.tensor, last_query: tl.tensor, doc: DocumentInfo
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that at least one of these queries sees."""
    start = tl.maximum(diagonal_key(first_query, doc) - doc.window_left, 0)
    stop = tl.minimum(diagonal_key(last_query, doc) + doc.window_right + 1, doc.k.seqlen)
    return start, stop


@triton.jit
def q_range(
    first_key: tl.tensor, last_key: tl.tensor, doc: DocumentInfo
) -> tuple[tl.tensor, tl.tensor]:
    """The queries that see at least one of these keys."""
    shift = diagonal_key(0, doc)
    start = tl.maximum(first_key - shift - doc.window_right, 0)
    stop = tl.minimum(last_key - shift + doc.window_left + 1, doc.q.seqlen)
    return start, stop


@triton.jit
def tile_q_range(keys: TileRows, doc: DocumentInfo) -> tuple[tl.tensor, tl.tensor]:
    """Empty for a tile of padding."""
    start, stop = q_range(keys.first_token, keys.last_token, doc)
    return start, tl.where(keys.first_token <= keys.last_token, stop, start)


@triton.jit
def tile_kv_range(queries: TileRows, doc: DocumentInfo) -> tuple[tl.tensor, tl.tensor]:
    """Empty for a tile of padding."""
    start, stop = kv_range(queries.first_token, queries.last_token, doc)
    return start, tl.where(queries.first_token <= queries.last_token, stop, start)


@triton.jit
def row_kv_ranges(queries: TileRows, doc: DocumentInfo) -> tuple[tl.tensor, tl.tensor]:
    """Each row's own KV range. It is empty for a row past the document's end."""
    query = queries.first_token + queries.token
    start, stop = kv_range(query, query, doc)
    return start, tl.where(queries.in_document, stop, 0)


@triton.jit
def sees_a_key(queries: TileRows, doc: DocumentInfo) -> tl.tensor:
    start, stop = row_kv_ranges(queries, doc)
    return start < stop


@triton.jit
def tile_needs_mask(
    queries: TileRows, keys: TileRows, doc: DocumentInfo, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Whether any of the tile's queries, padding aside, does not see all `BLOCK_N` keys."""
    # With first and last swapped, this gives the keys that every query sees.
    start, stop = kv_range(queries.last_token, queries.first_token, doc)
    return (keys.first_token < start) | (keys.first_token + BLOCK_N > stop)


@triton.jit
def unmasked_rows(
    keys: TileRows, doc: DocumentInfo, BLOCK_N: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The query rows that see all `BLOCK_N` keys. They lie within the document."""
    last_key = keys.first_token + BLOCK_N - 1
    start, stop = q_range(last_key, keys.first_token, doc)
    is_any = (start < stop) & (last_key < doc.k.seqlen)
    return tl.where(is_any, start, 0) * GROUP, tl.where(is_any, stop, 0) * GROUP


@triton.jit
def nonempty_loop(
    first_row: tl.tensor, steps: tl.tensor, end_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A mainloop's first row and its steps. An empty range gets one step, at the document's end.

    That step loads nothing, and the caller stores zeros in place of its result. If a pipelined loop
    can be skipped, `ptxas` serialises every `wgmma` in the kernel.

    Loops count steps, not rows. From a lower bound that is not a constant, Triton loses track of
    the addresses' alignment, and then neither vectorises nor prefetches.
    """
    first_row = tl.where(steps > 0, first_row, end_row)
    steps = tl.maximum(steps, 1)
    tl.assume(steps > 0)
    return first_row, steps
