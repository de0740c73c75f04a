"""All that follows from a call's shapes. Every layer of a model asks the same, so it is kept."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from packattn.backends import tuning
from packattn.backends.gpu import Gpu
from packattn.backends.triton.kernel import Kernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.backends.triton.kernels.records import Pack, Shape
from packattn.backends.triton.tiles import DELTA_COPIES, SHORT_LIMIT, Plan, plan_for

# The interpreter has no GPU of its own, so it runs an A100's tiles.
_INTERPRETED = Gpu("Triton's interpreter", "sm_80", multiprocessors=1, shared_memory=0)
_UNBOUNDED = 2**31 - 1
_plans_on_trial: Mapping[int, Plan] | None = None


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
    out_shape: tuple[int, ...]  # with the head dim in whole vectors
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
    plan, launches = _plan(gpu, dtype, qk_width, v_width), []
    for kernel in _classes(target.arch, dtype, plan, group, qk_width, v_width, is_backward):
        programs = (rows // kernel.tiles.owned + slots + 1) * kv_heads
        # With few key heads and tokens, the backward deals each tile's work out, to fill the GPU.
        parts = 1 + group if is_backward and programs < 4 * target.multiprocessors else 1
        launches.append(Launch(kernel, programs * parts, parts))
    return Grids(
        tuple(launches), pack, group, q[-1], v_dim, (*q[:-1], v_width), (q[-2], q_tokens), cross,
        on_nvidia=gpu is not None and gpu.capability is not None,
    )  # fmt: skip


def use_plans(plans: Mapping[int, Plan] | None) -> None:
    """Take these in place of the tuning file's, or with None go back to it."""
    global _plans_on_trial
    _plans_on_trial = plans
    grids_for.cache_clear()


def _plan(gpu: Gpu | None, dtype: torch.dtype, qk_dim: int, v_dim: int) -> Plan:
    """A tuned plan serves only the head dim and the element size that it was checked with."""
    if gpu is not None and dtype.itemsize == 2 and qk_dim == v_dim:
        tuned = tuning.load(gpu).plans if _plans_on_trial is None else _plans_on_trial
        if qk_dim in tuned:
            return tuned[qk_dim]
    return plan_for((gpu or _INTERPRETED).arch, dtype.itemsize, max(qk_dim, v_dim))


@cache
def _classes(
    arch: str,
    dtype: torch.dtype,
    plan: Plan,
    group: int,
    qk_dim: int,
    v_dim: int,
    is_backward: bool,
) -> list[Kernel]:
    """The short class, then the other. The backward relies on that order.

    A `Kernel` keeps its compiled code, so each architecture and dtype needs its own.
    """
    if is_backward:
        function, both = attention_backward, (plan.short_backward, plan.backward)
    else:
        function, both = attention_forward, (plan.short_forward, plan.forward)
    widest = max(16, 1 << (max(qk_dim, v_dim) - 1).bit_length())
    kernels = []
    for short, tiles in zip((True, False), both, strict=True):
        shape = Shape(
            group, qk_dim, v_dim, tiles.owned, tiles.step, tiles.dq_step or tiles.step,
            min(tiles.slab, widest), tiles.stages, short, SHORT_LIMIT,
            recompute_limit=DELTA_COPIES * plan.backward.owned if is_backward else 0,
        )  # fmt: skip
        kernels.append(Kernel(function, shape, tiles))
    return kernels
