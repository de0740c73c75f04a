"""The records that the host hands to the kernels, and that the kernels hand to each other.

Triton flattens them at compile time, so they cost nothing. A field that is None removes the code
that would have used it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Shape:
    """All that a kernel is compiled for, apart from its dtype and which options are on."""

    group: int  # query heads to a key head
    qk_dim: int
    v_dim: int
    owned: int  # rows in the tile that a program writes
    step: int  # rows that it reads on each turn of its inner loop
    dq_step: int  # likewise, in the backward's loop for dQ
    slab: int  # columns in each strip of a tile
    stages: int  # of each loop's pipeline
    short: bool  # which size class of documents the launch serves
    short_limit: int  # the longest document in the short class
    recompute_limit: int  # the longest whose backward recomputes delta


class Strided(NamedTuple):
    """An input, `[rows, length, heads, dim]`, with a unit stride along `dim`.

    Strides are in bytes. They are then always multiples of 16, so Triton, which specialises on
    that, compiles one kernel for every memory layout.
    """

    data: Any
    row_bytes: Any
    token_bytes: Any
    head_bytes: Any


class Slots(NamedTuple):
    """Where every slot is full, `used` is the offsets again: padding then needs no new compile."""

    q_offsets: Any
    q_used: Any
    kv_offsets: Any
    kv_used: Any


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    slopes: Any
    slopes_stride: Any  # from one slot to the next; 0 if they share their slopes
    sinks: Any
    seed: Any
    drop_below: Any
    keep_gain: Any


class Pack(NamedTuple):
    """The counts. They arrive one by one, since `do_not_specialize` cannot reach into a tuple."""

    slots: Any
    kv_heads: Any
    q_tokens: Any
    q_row_length: Any
    kv_tokens: Any
    kv_row_length: Any
    window_left: Any
    window_right: Any


class Span(NamedTuple):
    """The queries or the keys of a slot: `length` tokens of document, then padding to `extent`."""

    start: Any
    length: Any
    extent: Any


class Document(NamedTuple):
    slot: Any
    q: Any  # Span
    kv: Any  # Span
    left: Any  # the window, cut down to the document so that sums cannot overflow
    right: Any


class Cursor(NamedTuple):
    """A tensor as seen from a document's first token and a group's first head."""

    origin: Any
    token_stride: Any
    head_stride: Any


class Tile(NamedTuple):
    """Consecutive rows of a document, with the heads of a group folded in.

    With three heads to a group, row 7 is head 1 of token 2. Key tiles have groups of one.
    """

    group: Any
    first_row: Any  # scalars, counted from the document's start
    first_token: Any
    last_token: Any
    token: Any  # for each row, counted from first_token
    head: Any
    in_document: Any
    in_slot: Any
