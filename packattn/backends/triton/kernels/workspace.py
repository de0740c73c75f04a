"""The backward's workspace. One float32 allocation holds three arrays, end to end.

    counters    [kv_heads, 2, tokens rounded up]          int32, which `backward_preprocess` clears
    row stats   [1 + PRIVATE_COPIES, kv_heads, total_q * group, 2]        -lse * log2(e), and delta
    partials    [max_splits, kv_heads, total_k, head_dim + head_dim_v]    only if tiles can be split

For trees, the partials start with `[kv_heads, split_factor * total_k]` more rows. A segment with
over `max_splits` keeps them there, as `[splits, seqlen]`, from the row `split_keys_before`.

The first plane of counters has, at a document's first query, how many of its tiles have stored
their row stats. The second has, at a key tile's first key, how many of its splits have arrived.
"""

import triton
import triton.language as tl

from packattn.backends.triton.kernels.memory import view_contiguous
from packattn.backends.triton.kernels.records import (
    DocumentInfo,
    KernelConfig,
    KeyGradient,
    ProblemSizes,
    TensorView,
    VarlenParams,
)
from packattn.backends.triton.kernels.trees import split_factor, split_keys_before, subtree_splits

PRIVATE_COPIES = tl.constexpr(8)  # of the row stats: one for each key tile of a short document
COUNTER_RUN = tl.constexpr(32)  # the tokens are rounded up to a multiple of this
STATS_STORED, SPLITS_ARRIVED = tl.constexpr(0), tl.constexpr(1)


def counter_runs(sizes: ProblemSizes) -> int:
    """On the host, as is the next."""
    runs: int = -(-max(sizes.total_q, sizes.total_k) // COUNTER_RUN.value)
    return runs


def workspace_size(
    config: KernelConfig, sizes: ProblemSizes, max_splits: int, has_tree: bool
) -> int:
    size = 2 * counter_runs(sizes) * COUNTER_RUN.value
    size += (1 + PRIVATE_COPIES.value) * (sizes.total_q + sizes.total_q % 2) * config.group * 2
    planes = max_splits if max_splits > 1 else 0
    if has_tree and config.can_split:
        planes += split_factor.fn(sizes.kv_heads, config.group)
    size += planes * sizes.total_k * (config.head_dim + config.head_dim_v)
    return int(sizes.kv_heads * size)


@triton.jit
def counter_ptr(
    workspace: tl.tensor,
    plane: tl.tensor,
    kv_head: tl.tensor,
    token: tl.tensor,
    sizes: ProblemSizes,
) -> tl.tensor:
    runs = tl.cdiv(tl.maximum(sizes.total_q, sizes.total_k), COUNTER_RUN)
    offset = (2 * kv_head.to(tl.int64) + plane) * runs * COUNTER_RUN + token
    return workspace.to(tl.pointer_type(tl.int32)) + offset


@triton.jit
def row_stats_ptr(
    workspace: tl.tensor,
    copy: tl.tensor,
    kv_head: tl.tensor,
    token: tl.tensor,
    sizes: ProblemSizes,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The pairs lie in packed-GQA row order, so the dK/dV loop reaches them by constant offsets.

    In `[heads, total_q]`, each column that a thread holds would take two registers for its address.
    """
    first = counter_ptr(workspace, 0, sizes.kv_heads, 0, sizes).to(tl.pointer_type(tl.float32))
    plane = tl.cast(copy, tl.int64) * sizes.kv_heads + kv_head
    return first + (plane * tl.cdiv(sizes.total_q, 2) * 2 + token) * (GROUP * 2)


@triton.jit
def view_key_gradient(
    gradient: tl.tensor,
    workspace: tl.tensor,
    doc: DocumentInfo,
    kv_head: tl.tensor,
    max_splits: tl.tensor,
    varlen: VarlenParams,
    sizes: ProblemSizes,
    CONFIG: tl.constexpr,
    IS_DV: tl.constexpr,
) -> KeyGradient:
    WIDTH: tl.constexpr = CONFIG.head_dim + CONFIG.head_dim_v
    HEAD_DIM: tl.constexpr = CONFIG.head_dim_v if IS_DV else CONFIG.head_dim
    first = row_stats_ptr(workspace, 1 + PRIVATE_COPIES, 0, 0, sizes, CONFIG.group)
    first += CONFIG.head_dim if IS_DV else 0
    row = kv_head.to(tl.int64) * sizes.total_k + doc.k.start
    split_rows = sizes.kv_heads.to(tl.int64) * sizes.total_k
    if varlen.tree is not None:
        has_more = subtree_splits(doc, varlen, sizes, CONFIG.group) > max_splits
        factor = split_factor(sizes.kv_heads, CONFIG.group)
        own_row = kv_head.to(tl.int64) * sizes.total_k * factor
        own_row += split_keys_before(doc.segment, varlen, sizes, CONFIG.group)
        row = tl.where(has_more, own_row, row + factor * split_rows)
        split_rows = tl.where(has_more, doc.k.seqlen, split_rows)
    return KeyGradient(
        result=view_contiguous(gradient, doc.k, sizes.kv_heads, kv_head, HEAD_DIM),
        partials=TensorView(first + row * WIDTH, WIDTH, 0),
        split_stride=split_rows * WIDTH,
    )


@triton.jit
def signal(counter: tl.tensor, SEM: tl.constexpr) -> tl.tensor:
    """Counts this program, after the stores of all its threads. Returns the earlier count."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem=SEM, scope="gpu")
