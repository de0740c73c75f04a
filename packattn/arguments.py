"""Turns what the user passed into a `Call`, or raises an error that names the argument."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from packattn import ops
from packattn import tree as trees
from packattn.backends import dropout
from packattn.backends.call import Call
from packattn.backends.protocol import token_count
from packattn.layout import Boundaries, Layout, segments_of
from packattn.offsets import MAX_TOKENS, as_offsets_tensor, require

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def build_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Boundaries,
    *,
    cu_seqlens_k: Boundaries | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = True,
    backend: str = "auto",
) -> Call:
    """The caller has checked that q, k and v are tensors of one rank, 3 or 4."""
    q, k, v = apply_autocast(q, k, v)
    head_dim = _check_inputs(q, k, v, cu_seqlens_k is not None)
    q_offsets, seqused_q = _segments(cu_seqlens, q, "cu_seqlens")
    kv_offsets = seqused_k = None
    if (tree := _tree_of(cu_seqlens)) is not None:
        tree = tree.to(q.device)
    if cu_seqlens_k is not None:
        if tree is not None or _tree_of(cu_seqlens_k) is not None:
            raise ValueError("cu_seqlens_k cannot be used with shared prefixes or a tree")
        kv_offsets, seqused_k = _segments(cu_seqlens_k, k, "cu_seqlens_k")
        if kv_offsets.shape != q_offsets.shape:
            raise ValueError(
                f"cu_seqlens_k must have as many entries as cu_seqlens, {q_offsets.shape[0]}, "
                f"got {kv_offsets.shape[0]}"
            )

    if alibi_slopes is not None:
        alibi_slopes = _slopes(alibi_slopes, q, q_offsets.shape[0] - 1, tree)
    if sinks is not None:
        sinks = _per_head(sinks, q, "sinks", [(q.shape[-2],)])
    scale = head_dim**-0.5 if scale is None else _number(scale, "scale")
    softcap = 0.0 if softcap is None else _number(softcap, "softcap")
    if softcap and not 1e-30 <= softcap <= 1e30:  # the kernels divide by it in float32
        raise ValueError(
            f"softcap must be positive, from 1e-30 to 1e30, or 0 or None for no cap; got {softcap}"
        )
    seed = None
    if type(dropout_p) is not float or dropout_p:
        dropout_p = _number(dropout_p, "dropout_p")
        if not 0 <= dropout_p <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
        seed = dropout.draw_seed(q.device) if dropout_p else None
    left, right = (-1, -1) if window is None else _window(window)
    if tree is not None:
        right = _right_in_a_tree(causal, right)
    elif causal:
        right = 0
    # By position, which takes half the time. tests/api/test_option_record.py checks the order.
    return Call(
        q, k, v, q_offsets, seqused_q, kv_offsets, seqused_k, alibi_slopes, sinks, seed, scale,
        left, right, softcap, dropout_p, bool(deterministic), backend, tree,
    )  # fmt: skip


def check_rank(tensors: dict[str, Tensor], rank: int, axes: str) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if type(x) is not Tensor:
            _check_local(x, name)
        if x.ndim != rank:
            raise ValueError(f"{name} must be {axes}, got shape {list(x.shape)}")


def _check_local(x: Tensor, name: str) -> None:
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor. Pass its values(), with its offsets()")
    if hasattr(x, "placements"):  # importing DTensor to ask would take a second
        raise TypeError(
            f"{name} is a DTensor, but the kernels take this rank's own tensors. Shard by heads, "
            "and pass to_local() or use local_map. To split the tokens, see packattn.parallel"
        )


def apply_autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA's rule: under autocast, every float but float64 goes to the autocast dtype."""
    kind = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type  # .type is slow
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return q, k, v
    dtype = torch.get_autocast_dtype(kind)
    q, k, v = (x.to(dtype) if x.dtype in _DTYPES[:3] else x for x in (q, k, v))
    return q, k, v


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, cross: bool) -> int:
    """Returns the head dim."""
    dtype, device = q.dtype, q.device
    if dtype not in _DTYPES:
        raise ValueError(f"q must be bfloat16, float16, float32 or float64, got {dtype}")
    if not (k.dtype is dtype is v.dtype and k.device == device == v.device):
        for name, x in ("k", k), ("v", v):
            if x.dtype != dtype:
                raise ValueError(f"{name} must have the dtype of q, {dtype}, got {x.dtype}")
            if x.device != device:
                raise ValueError(f"{name} must be on the device of q, {device}, got {x.device}")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    heads, kv_heads, head_dim = q_shape[-2], k_shape[-2], q_shape[-1]
    if k_shape[-1] != head_dim:
        raise ValueError(f"k must have the head dim of q, {head_dim}, got {k_shape[-1]}")
    if v_shape[0] != k_shape[0] or v_shape[-3] != k_shape[-3] or v_shape[-2] != kv_heads:
        raise ValueError(
            f"v must have the tokens and heads of k, {list(k_shape[:-1])}, got {list(v_shape[:-1])}"
        )
    if head_dim == 0 or v_shape[-1] == 0:
        raise ValueError("q, k and v must have a head dim of at least 1, got 0")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"the heads of q must be a positive multiple of the heads of k, got {heads} and "
            f"{kv_heads}"
        )
    if not cross and (q_shape[0] != k_shape[0] or q_shape[-3] != k_shape[-3]):
        raise ValueError(
            f"k must have as many tokens as q, {token_count(q)}, unless cu_seqlens_k is given; "
            f"got {token_count(k)}"
        )
    return head_dim


def _segments(boundaries: Boundaries, x: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
    """`cu_seqlens` and `seqused` on the device of `x`, checked against its tokens."""
    shape = x.shape
    row_length = shape[-3]
    tokens = row_length if len(shape) == 3 else shape[0] * row_length
    if tokens > MAX_TOKENS:
        raise ValueError(f"a call takes fewer than 2^31 tokens, got {tokens}")
    if not isinstance(boundaries, Layout):
        return ops.own_offsets(as_offsets_tensor(boundaries, name), None, x, tokens, name), None

    segments, device = segments_of(boundaries), x.device
    cu_seqlens, seqused = segments.cu_seqlens, segments.seqused
    if torch.compiler.is_compiling() or type(x) is not Tensor or cu_seqlens.device != device:
        cu_seqlens = ops.own_offsets(cu_seqlens, seqused, x, tokens, name)
        return cu_seqlens, None if seqused is None else seqused.to(device)
    if (size := (tokens, row_length)) not in segments.checked_sizes:
        checked = ops.own_offsets(cu_seqlens, seqused, x, tokens, name)
        if type(checked) is Tensor:  # a fake result has checked nothing
            segments.checked_sizes.add(size)
    return cu_seqlens, seqused


def _tree_of(boundaries: Boundaries) -> Tensor | None:
    return segments_of(boundaries).tree if isinstance(boundaries, Layout) else None


def _right_in_a_tree(causal: bool, right: int) -> int:
    """The window's right side in bidirectional segments.

    A side of 0 is flash-attn's way to say `causal=True`, and leaves those segments whole too.
    """
    if not causal and right != 0:
        raise ValueError(
            "shared prefixes and trees need causal=True: a prefix that sees its response cannot "
            "be shared. Layout.from_tree can make single segments bidirectional"
        )
    return right or -1


def _slopes(slopes: Tensor, q: Tensor, segments: int, tree: Tensor | None) -> Tensor:
    """`[heads]` or `[segments, heads]`. The user gives a tree one row, which its segments share."""
    by_tree = tree is not None and isinstance(slopes, Tensor) and slopes.ndim == 2
    documents, heads = slopes.shape[0] if by_tree else segments, q.shape[-2]
    slopes = _per_head(slopes, q, "alibi_slopes", [(heads,), (documents, heads)])
    if slopes.requires_grad:
        raise ValueError("alibi_slopes gets no gradient, so it must not require one; detach it")
    if tree is None or not by_tree:
        return slopes
    root = (tree[:, trees.PARENT] < 0).cumsum(0) - 1  # the last row's is the number of roots
    require(
        root[-1:] == documents,
        "alibi_slopes must be [heads], or have a row for each root of the layout",
        lambda _: f"it has {documents} for {int(root[-1])} roots",
    )
    return slopes[root[:-1]]


def _per_head(values: Tensor, q: Tensor, name: str, shapes: list[tuple[int, ...]]) -> Tensor:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {kind}")
    _check_local(values, name)
    if not any(values.shape == shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, got {list(values.shape)}")
    if values.device != q.device:
        raise ValueError(f"{name} must be on the device of q, {q.device}, got {values.device}")
    return values.to(torch.promote_types(q.dtype, torch.float32)).contiguous()


def _number(value: float, name: str) -> float:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, Tensor):  # its gradient would be dropped, and reading it would sync
        raise TypeError(f"{name} must be a Python number, got a tensor")
    if not isinstance(value, (float, int)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _window(window: Sequence[int]) -> tuple[int, int]:
    try:
        left, right = (side if isinstance(side, int) else operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise TypeError(
            f"window must be a pair of integers (left, right), got {window!r}"
        ) from None
    if left < -1 or right < -1:
        raise ValueError(
            f"each side of window must be at least 0, or -1 for no bound, got {window}"
        )
    return min(left, MAX_TOKENS), min(right, MAX_TOKENS)
