"""From products to scores: the scale, softcap, ALiBi, the mask and dropout.

Scores are in base 2. A block of them is `[queries, keys]`, or `[keys, queries]` where the backward
wants it so; `Q_AXIS` says which.
"""

import math

import triton
import triton.language as tl

from packattn.backends import dropout
from packattn.backends.triton.kernels.documents import keys_of_rows, position_of, queries_seeing
from packattn.backends.triton.kernels.records import Document, Scoring, Tile

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
MIX_1 = tl.constexpr(dropout.MIX_1)
MIX_2 = tl.constexpr(dropout.MIX_2)
SPARE_BITS = tl.constexpr(32 - dropout.BITS)


@triton.jit
def along(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 1 - AXIS)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential form cancels, and a large cap magnifies that, so use the series."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 1 / 64, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def to_scores(
    products: tl.tensor,
    queries: Tile,
    keys: Tile,
    document: Document,
    first_head: tl.tensor,
    scoring: Scoring,
    Q_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the softcap's derivative."""
    if scoring.softcap is None:
        scores = products * (scoring.scale * LOG2_E)
        derivative = 1.0
    else:
        capped = tanh(products * (scoring.scale / scoring.softcap))
        scores = capped * (scoring.softcap * LOG2_E)
        derivative = 1 - capped * capped
    if scoring.slopes is not None:
        slopes = scoring.slopes + document.slot.to(tl.int64) * scoring.slopes_stride + first_head
        # False only for an empty document. The padding after the last offset has no slopes.
        exists = queries.head < document.q.length * queries.group
        slope = tl.load(slopes + queries.head, mask=exists, other=0.0) * LOG2_E
        position = position_of(queries.first_token + queries.token, document)
        distance = along(position, Q_AXIS) - along(keys.first_token + keys.token, 1 - Q_AXIS)
        scores -= along(slope, Q_AXIS) * tl.abs(distance).to(tl.float32)
    return scores, derivative


@triton.jit
def masked(
    scores: tl.tensor,
    row_term: tl.tensor,
    edge: tl.tensor,
    queries: Tile,
    keys: Tile,
    document: Document,
    Q_AXIS: tl.constexpr,
) -> tl.tensor:
    """`scores + row_term` where the query sees the key, and minus infinity elsewhere.

    The scores stay out of the branch. If they passed through it, Triton would not see that one
    matmul feeds the next, and would send them through shared memory.
    """
    term = tl.broadcast_to(along(row_term, Q_AXIS), scores.shape)
    if edge:
        # A thread holds two rows and many columns, so each row works out its range of columns.
        if Q_AXIS == 0:
            start, stop = keys_of_rows(queries, document)
            first_column = keys.first_row
        else:
            key = keys.first_token + keys.token
            start, stop = queries_seeing(key, key, document)
            start, stop = start * queries.group, stop * queries.group
            first_column = queries.first_row
        column = tl.arange(0, scores.shape[1])[None, :] + (first_column - start)[:, None]
        count = tl.maximum(stop - start, 0)[:, None]
        term = tl.where(column.to(tl.uint32) < count.to(tl.uint32), term, float("-inf"))
    return scores + term


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


@triton.jit
def dropout_gain(
    queries: Tile,
    keys: Tile,
    document: Document,
    first_head: tl.tensor,
    scoring: Scoring,
    Q_AXIS: tl.constexpr,
) -> tl.tensor:
    """0 for a dropped weight and 1 / (1 - p) for a kept one, by the hash in backends/dropout.py."""
    seed = tl.load(scoring.seed)
    token = (document.q.start + queries.first_token + queries.token).to(tl.uint32)
    row = mix(mix(token ^ seed.to(tl.uint32)) + (first_head + queries.head).to(tl.uint32))
    column = mix((keys.first_token + keys.token).to(tl.uint32) ^ (seed >> 32).to(tl.uint32))
    draw = (mix(along(row, Q_AXIS) ^ along(column, 1 - Q_AXIS)) >> SPARE_BITS).to(tl.int32)
    return tl.where(draw < scoring.drop_below, 0.0, scoring.keep_gain)
