"""All that follows from a call's shapes. Every layer of a model asks the same, so it is kept."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from packattn.backends.gpu import Gpu
from packattn.backends.triton.kernel import Kernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import Pack, Shape
from packattn.backends.triton.tiles import DELTA_COPIES, SHORT_LIMIT, plan_for

# The interpreter has no GPU of its own, so it runs an A100's tiles.
_INTERPRETED = Gpu("Triton's interpreter", "sm_80", multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    parts: int  # programs that share one tile of the backward


class Grids(NamedTuple):
    launches: tuple[Launch, ...]
    pack: Pack
    group: int
    qk_dim: int
    v_dim: int
    out_shape: tuple[int, ...]  # with the head size in whole vectors
    lse_shape: tuple[int, int]
    cross: bool
    on_nvidia: bool


@lru_cache(maxsize=256)
def grids_for(
    gpu: Gpu | None,
    dtype: torch.dtype,
    q: torch.Size,
    k: torch.Size,
    v_dim: int,
    slots: int,
    cross: bool,
    window_left: int,
    window_right: int,
    is_backward: bool,
) -> Grids:
    target, kv_heads, group = gpu or _INTERPRETED, k[-2], q[-2] // k[-2]
    q_tokens, kv_tokens = math.prod(q[:-2]), math.prod(k[:-2])
    window = (_UNBOUNDED if side < 0 else side for side in (window_left, window_right))
    pack = Pack(slots, kv_heads, q_tokens, q[-3], kv_tokens, k[-3], *window)
    qk_width, v_width = (dim + -dim % (16 // dtype.itemsize) for dim in (q[-1], v_dim))

    rows = q_tokens + cross * kv_tokens if is_backward else q_tokens * group
    launches = []
    for kernel in _classes(target.arch, dtype, group, qk_width, v_width, is_backward):
        programs = (rows // kernel.tiles.owned + slots + 1) * kv_heads
        # With few key heads and tokens, the backward deals each tile's work out, to fill the GPU.
        parts = 1 + group if is_backward and programs < 4 * target.multiprocessors else 1
        launches.append(Launch(kernel, programs * parts, parts))
    return Grids(
        tuple(launches), pack, group, q[-1], v_dim, (*q[:-1], v_width), (q[-2], q_tokens), cross,
        on_nvidia=gpu is not None and gpu.capability is not None,
    )  # fmt: skip


@cache
def _classes(
    arch: str, dtype: torch.dtype, group: int, qk_dim: int, v_dim: int, is_backward: bool
) -> list[Kernel]:
    """The short class, then the other. The backward relies on that order."""
    plan = plan_for(arch, dtype.itemsize, max(qk_dim, v_dim))
    if is_backward:
        function, both = attention_backward, (plan.short_backward, plan.backward)
    else:
        function, both = attention_forward, (plan.short_forward, plan.forward)
    widest = max(16, 1 << (max(qk_dim, v_dim) - 1).bit_length())
    kernels = []
    for short, tiles in zip((True, False), both, strict=True):
        shape = Shape(
            group, qk_dim, v_dim, tiles.owned, tiles.step, min(tiles.slab, widest),
            short, SHORT_LIMIT, recompute_limit=DELTA_COPIES * plan.backward.owned,
        )  # fmt: skip
        kernels.append(Kernel(function, shape, tiles))
    return kernels
