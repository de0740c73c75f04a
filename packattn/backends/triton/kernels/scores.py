"""What happens to `Q K^T` around the softmax: the scale, softcap, ALiBi, the mask and dropout.

Scores are scaled by log2(e), for `exp2`. A tile of them is `[queries, keys]` if `Q_AXIS` is 0, and
`[keys, queries]`, as in the dK/dV loop, if it is 1.
"""

import math

import triton
import triton.language as tl

from packattn.backends import dropout
from packattn.backends.triton.kernels.ranges import diagonal_key, q_range, row_kv_ranges
from packattn.backends.triton.kernels.records import DocumentInfo, ScoreParams, TileRows

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
MIX_1 = tl.constexpr(dropout.MIX_1)
MIX_2 = tl.constexpr(dropout.MIX_2)
SPARE_BITS = tl.constexpr(32 - dropout.BITS)


@triton.jit
def along(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`x[:, None]` for axis 0, and `x[None, :]` for axis 1."""
    return tl.expand_dims(x, 1 - AXIS)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 this uses the series: the formula with `exp` cancels, and a large cap magnifies it."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 1 / 64, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def compute_scores(
    qk: tl.tensor,
    queries: TileRows,
    keys: TileRows,
    doc: DocumentInfo,
    first_head: tl.tensor,
    scoring: ScoreParams,
    Q_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores before the mask, and the softcap's derivative."""
    if scoring.softcap is None:
        scores = qk * (scoring.scale * LOG2_E)
        dtanh = 1.0
    else:
        capped = tanh(qk * (scoring.scale / scoring.softcap))
        scores = capped * (scoring.softcap * LOG2_E)
        dtanh = 1 - capped * capped
    if scoring.alibi_slopes is not None:
        slopes = scoring.alibi_slopes + doc.segment.to(tl.int64) * scoring.alibi_stride + first_head
        # The mask is false only for an empty document, such as the padding after the last offset,
        # which has no slopes. The interpreter needs it to have an element for each row.
        has_slope = queries.head < doc.q.seqlen * queries.group
        slope = tl.load(slopes + queries.head, mask=has_slope, other=0.0) * LOG2_E
        diagonal = diagonal_key(queries.first_token + queries.token, doc)
        distance = along(diagonal, Q_AXIS) - along(keys.first_token + keys.token, 1 - Q_AXIS)
        scores -= along(slope, Q_AXIS) * tl.abs(distance).to(tl.float32)
    return scores, dtanh


@triton.jit
def apply_mask(
    scores: tl.tensor,
    query_bias: tl.tensor,
    needs_mask: tl.tensor,
    queries: TileRows,
    keys: TileRows,
    doc: DocumentInfo,
    Q_AXIS: tl.constexpr,
) -> tl.tensor:
    """`scores + query_bias` where the query sees the key, and minus infinity elsewhere.

    The branch builds only an additive mask. If the scores passed through it, Triton would not see
    that one GEMM feeds the next, and would send them through shared memory.
    """
    bias = tl.broadcast_to(along(query_bias, Q_AXIS), scores.shape)
    if needs_mask:
        # A thread holds two rows and many columns, so each row computes its range of columns.
        if Q_AXIS == 0:
            start, stop = row_kv_ranges(queries, doc)
            first_column = keys.first_row
        else:
            key = keys.first_token + keys.token
            start, stop = q_range(key, key, doc)
            start, stop = start * queries.group, stop * queries.group
            first_column = queries.first_row
        column = tl.arange(0, scores.shape[1])[None, :] + (first_column - start)[:, None]
        count = tl.maximum(stop - start, 0)[:, None]
        # One unsigned comparison tests both ends of the range.
        bias = tl.where(column.to(tl.uint32) < count.to(tl.uint32), bias, float("-inf"))
    return scores + bias


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


@triton.jit
def dropout_scale(
    queries: TileRows,
    keys: TileRows,
    doc: DocumentInfo,
    first_head: tl.tensor,
    scoring: ScoreParams,
    Q_AXIS: tl.constexpr,
) -> tl.tensor:
    """0 where P is dropped, and `keep_gain` where it is kept. backends/dropout.py has the hash."""
    seed = tl.load(scoring.dropout_seed)
    token = (doc.q.start + queries.first_token + queries.token).to(tl.uint32)
    row = mix(mix(token ^ seed.to(tl.uint32)) + (first_head + queries.head).to(tl.uint32))
    key = (doc.dropout_key + keys.first_token + keys.token).to(tl.uint32)
    column = mix(key ^ (seed >> 32).to(tl.uint32))
    draw = (mix(along(row, Q_AXIS) ^ along(column, 1 - Q_AXIS)) >> SPARE_BITS).to(tl.int32)
    return tl.where(draw < scoring.drop_below, 0.0, scoring.keep_gain)
