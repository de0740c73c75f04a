"""The records that the host passes to the kernels, and that the kernels' functions pass on.

Triton flattens them at compile time, so they cost nothing. A field that is None compiles out the
code that would have used it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """All that a kernel is compiled for, apart from its dtype and which options are on."""

    group: int  # query heads per KV head
    head_dim: int
    head_dim_v: int
    block_m: int  # the tile of the forward, and of the backward's dQ loop
    block_n: int
    block_m_dkv: int  # the tile of the backward's dK/dV loop
    block_n_dkv: int  # equals block_m, so that no document has more key tiles than query tiles
    block_d: int  # columns in a head-dim chunk
    num_stages: int
    on_nvidia: bool
    # This launch serves the documents with `min_seqlen <= seqlen <= max_seqlen`. None is unbounded.
    min_seqlen: int | None = None
    max_seqlen: int | None = None
    # The rest are the backward's.
    can_signal: bool = False  # whether programs may hand results to each other
    can_split: bool = False  # whether several programs may share a tile of dK and dV
    separate_dk_dv: bool = False  # whether dV and dK each get a loop, for want of registers


class ByteStrides(NamedTuple):
    """Of an input of shape `[rows, length, heads, head_dim]`, contiguous along the head dim.

    In bytes, they are multiples of 16. Triton specialises on that, and so compiles one kernel for
    every memory layout.
    """

    row: Any
    token: Any
    head: Any


class VarlenParams(NamedTuple):
    """Where the segments lie.

    If no segment has padding, `seqused` is given the address of `cu_seqlens` in place of None, so
    that packs with and without padding share one compiled kernel.
    """

    cu_seqlens_q: Any
    seqused_q: Any
    cu_seqlens_k: Any  # None if the keys lie as the queries do
    seqused_k: Any
    tree: Any  # the table of packattn/tree.py, or None


class ScoreParams(NamedTuple):
    """The options that act on scores and probabilities. One that is off is None."""

    scale: Any
    softcap: Any = None
    alibi_slopes: Any = None
    alibi_stride: Any = None  # from one segment's slopes to the next; 0 if all share them
    sinks: Any = None
    dropout_seed: Any = None
    drop_below: Any = None  # a hash below this drops the probability
    keep_gain: Any = None  # 1 / (1 - dropout_p)


class ProblemSizes(NamedTuple):
    """Each is a kernel argument of its own, since `do_not_specialize` cannot reach into a tuple."""

    num_segments: Any
    kv_heads: Any
    total_q: Any  # tokens, over all rows of the batch
    row_length_q: Any  # tokens in one row of the batch
    total_k: Any
    row_length_k: Any
    window_left: Any
    window_right: Any


class BackwardSchedule(NamedTuple):
    """How the backward shares out its work. As with `ProblemSizes`, each is an argument."""

    cache_tiles: Any  # the tiles whose inputs L2 holds at once
    max_inline_seqlen: Any  # up to this length, a document's own programs compute delta
    max_splits: Any  # of a tile of dK and dV
    min_split_rows: Any


class SegmentSpan(NamedTuple):
    """A segment's queries or keys: `seqlen` tokens of document, then padding."""

    start: Any
    seqlen: Any
    seqlen_padded: Any


class DocumentInfo(NamedTuple):
    segment: Any
    q: Any  # SegmentSpan
    k: Any  # SegmentSpan
    diagonal: Any  # the key that has the first query's position; it may lie outside the span
    window_left: Any  # clamped to the document's length, so that sums cannot overflow
    window_right: Any
    dropout_key: Any  # the number under which dropout hashes the first key


class PathCursor(NamedTuple):
    """On the way from a segment to its root: the end of the next run of keys."""

    segment: Any  # the run's last, or -1 if no run is left
    stop: Any  # the token after it
    keys_after: Any  # on the path, from there to the first query of the segment that walks


class Sweep(NamedTuple):
    """Steps of the dK/dV loop within one run of a subtree, counted from the subtree's start."""

    next_segment: Any  # where the next run starts
    stop: Any  # likewise, as a token
    diagonal: Any
    first_row: Any
    steps: Any


class SegmentBatch(NamedTuple):
    """The 32 segments among which a program's own lies."""

    docs: Any  # a DocumentInfo of vectors
    tiles: Any  # of each segment, for one KV head
    priority: Any  # the highest runs first
    first_slot: Any
    is_last: Any


class WorkRange(NamedTuple):
    """Some tiles of one segment, for all KV heads, and a program's place among them."""

    segment: Any
    first_tile: Any
    num_tiles: Any  # 0 for a spare program
    index: Any  # below `num_tiles * kv_heads`


class TensorView(NamedTuple):
    """A tensor, offset to a document's first token and a group's first head."""

    ptr: Any
    token_stride: Any
    head_stride: Any


class BackwardInputs(NamedTuple):
    """What a backward program reads, offset to its document and its group of heads."""

    doc: Any  # DocumentInfo
    kv_head: Any
    first_head: Any
    q: Any  # TensorView, as are the rest
    k: Any
    v: Any
    do: Any


class DeltaInputs(NamedTuple):
    """What delta is computed from, offset likewise. Each is a `TensorView`."""

    out: Any
    do: Any
    lse: Any
    dlse: Any


class KeyGradient(NamedTuple):
    """Where dK or dV goes, offset likewise."""

    result: Any  # TensorView
    partials: Any  # TensorView, of split 0
    split_stride: Any  # from one split's partials to the next's


class DkvSplit(NamedTuple):
    """A program's share of a tile of dK and dV: the query rows that it sums over."""

    n_block: Any
    index: Any  # among the tile's splits
    count: Any  # of those; the program has no share if `index >= count`
    first_row: Any  # a multiple of `block_m_dkv`
    steps: Any  # of `block_m_dkv` rows; 0 if no query sees the tile


class TileRows(NamedTuple):
    """The token and head of each row of a tile.

    With three query heads per KV head, row 7 is head 1 of token 2. A key tile has a `group` of 1.
    """

    group: Any
    # Scalars, counted from the document's start:
    first_row: Any
    first_token: Any
    last_token: Any
    # One element for each row:
    token: Any  # counted from first_token
    head: Any  # within the group
    in_document: Any
    in_segment: Any
