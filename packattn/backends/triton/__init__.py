"""The `triton` backend. Importing this module does not import Triton."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from types import ModuleType

import torch
from torch import Tensor

from packattn.backends import gpu
from packattn.backends.call import Call, SupportedOptions
from packattn.backends.protocol import Gradients
from packattn.backends.triton.tiles import INTERPRETED_ARCH, TileSet, max_head_dim

SUPPORTS = SupportedOptions(
    "seqused_q", "cu_seqlens_k", "seqused_k", "scale", "window_left", "window_right", "softcap",
    "alibi_slopes", "sinks", "dropout_p", "dropout_seed", "deterministic", "tree",
)  # fmt: skip

_OLDEST_TRITON = (3, 6)


def why_unusable(device: torch.device) -> str | None:
    target = gpu.driver.describe(device)
    if target is None:
        if device.type == "cpu" and is_interpreted():
            return _why_not_importable()
        return f"it needs a GPU, or TRITON_INTERPRET=1 on a CPU, and the tensors are on {device}"
    return _why_too_old(target) or _why_not_importable() or _why_not_startable()


def why_refused(call: Call) -> str | None:
    q, k, v, cu_seqlens_q = call[:4]
    target = gpu.driver.describe(q.device)
    return _why_refused(
        target, q.dtype, q.shape, k.shape, v.shape[-1], cu_seqlens_q.numel(), call.tree is not None
    )


@lru_cache(maxsize=256)
def _why_refused(
    target: gpu.Gpu | None,
    dtype: torch.dtype,
    q_shape: torch.Size,
    k_shape: torch.Size,
    head_dim_v: int,
    num_offsets: int,
    has_tree: bool,
) -> str | None:
    head_dim, kv_heads = q_shape[-1], k_shape[-2]
    if dtype == torch.float64:
        return "it takes bfloat16, float16 and float32, and q is float64"
    if dtype == torch.bfloat16 and is_interpreted():
        return "q is bfloat16, which Triton's interpreter multiplies wrongly"
    arch = INTERPRETED_ARCH if target is None else target.arch
    if (widest := max(head_dim, head_dim_v)) > (most := max_head_dim(arch, dtype.itemsize)):
        name = str(dtype).removeprefix("torch.")
        return f"it takes head dims up to {most} in {name} on {arch}, and this one is {widest}"
    rows = (q_shape.numel() + k_shape.numel()) // head_dim
    if has_tree:  # its splits count as rows, up to as many again
        rows *= 2
    if max(rows // kv_heads + 1024, rows // 16 + num_offsets * kv_heads) >= 2**31:
        return "it counts rows and tiles in 32 bits, and q has too many tokens for its heads"
    return None


def forward(call: Call) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _launcher().forward(call)
    return results


def backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    gradients: Gradients = _launcher().backward(call, out, lse, d_out, d_lse)
    return gradients


def checked_offsets(
    cu_seqlens: Tensor, seqused: Tensor | None, tokens: int, row_length: int
) -> Tensor:
    """A contiguous int32 copy of `cu_seqlens`. The one launch also asserts that they are valid."""
    copy: Tensor = _launcher().checked_offsets(cu_seqlens, seqused, tokens, row_length)
    return copy


def use_tiles(tiles: Mapping[int, TileSet] | None) -> None:
    """For `packattn tune`: use these tiles, by head dim, and not the tuning file's."""
    from packattn.backends.triton import grids

    grids.use_tiles(tiles)


@cache
def is_interpreted() -> bool:
    """Triton reads TRITON_INTERPRET as it defines a kernel, so the answer holds for the process."""
    if _why_not_importable():
        return False
    from triton.runtime.jit import JITFunction

    from packattn.backends.triton.kernels.forward import attention_forward

    return not isinstance(attention_forward, JITFunction)


@cache
def _launcher() -> ModuleType:
    from packattn.backends.triton import launch

    return launch


@cache
def _why_too_old(target: gpu.Gpu) -> str | None:
    if target.capability is not None and target.capability < 80:
        return f"it needs sm_80 or later, and the {target.name} is {target.arch}"
    return None


@cache
def _why_not_importable() -> str | None:
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
            return f"it needs Triton 3.6 or later, and {triton.__version__} is installed"
        _launcher()
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None


@cache
def _why_not_startable() -> str | None:
    """Triton builds its own driver module on first use, with the machine's C compiler."""
    if is_interpreted():
        return None
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return (
            "Triton cannot start; it needs a C compiler and Python's headers "
            f"({type(error).__name__}: {error})"
        )
    return None
