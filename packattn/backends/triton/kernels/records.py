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
    block_n_dkv: int  # equals block_m, so that one index names a query tile and a key tile
    block_d: int  # columns in a head-dim chunk
    num_stages: int
    is_short: bool  # whether this launch serves the short documents or the long ones
    max_short_seqlen: int
    max_recompute_seqlen: int  # up to this length, each backward program recomputes delta


class StridedInput(NamedTuple):
    """An input of shape `[rows, length, heads, head_dim]`, contiguous along the head dim.

    Strides are in bytes, which makes them multiples of 16. Triton specialises on that, and so
    compiles one kernel for every memory layout.
    """

    data: Any
    row_bytes: Any
    token_bytes: Any
    head_bytes: Any


class VarlenParams(NamedTuple):
    """Where the segments lie.

    If no segment has padding, `seqused` is given the address of `cu_seqlens` in place of None, so
    that packs with and without padding share one compiled kernel.
    """

    cu_seqlens_q: Any
    seqused_q: Any
    cu_seqlens_k: Any  # None if the keys lie as the queries do
    seqused_k: Any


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


class SegmentSpan(NamedTuple):
    """A segment's queries or keys: `seqlen` tokens of document, then padding."""

    start: Any
    seqlen: Any
    seqlen_padded: Any


class DocumentInfo(NamedTuple):
    segment: Any
    q: Any  # SegmentSpan
    k: Any  # SegmentSpan
    window_left: Any  # clamped to the document's length, so that sums cannot overflow
    window_right: Any


class TensorView(NamedTuple):
    """A tensor, offset to a document's first token and a group's first head."""

    ptr: Any
    token_stride: Any
    head_stride: Any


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
