"""Finds the attention that bypasses a `packed` block.

The block reroutes Python calls on its own thread. TorchScript, exported graphs, other threads and
other libraries go round it, but they all end in one of a few ops, which are watched at the
dispatcher. Inductor generates kernels of its own for two of them, so those are noted while tracing.
"""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn import ops, torch_private
from packattn.backends import torch as torch_backend
from packattn.sdpa import block
from packattn.sdpa.block import Bypass

_SDPA = (
    "attention that it cannot reroute, such as TorchScript's or an exported program's. Run that "
    "code as Python, or give packattn.scaled_dot_product_attention cu_seqlens"
)
_FLASH = "flash_attn_func, which takes no boundaries. Call flash_attn_varlen_func with the layout"
_SOFTMAX = (
    "a softmax over all of a row's tokens, written by hand or inside TorchScript or an exported "
    "program. Call F.scaled_dot_product_attention from Python instead"
)
_FLEX = "flex_attention, whose mask does not follow the documents"

# Each op, what calls it, and the axis of its keys' tokens. A softmax has no keys.
_OPS: dict[str, tuple[str, int | None]] = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": (_SDPA, 2),
    "aten::_scaled_dot_product_flash_attention": (_SDPA, 2),
    "aten::_scaled_dot_product_efficient_attention": (_SDPA, 2),
    "aten::_scaled_dot_product_cudnn_attention": (_SDPA, 2),
    "aten::_scaled_dot_product_fused_attention_overrideable": (_SDPA, 2),
    "aten::_scaled_dot_product_attention_math_for_mps": (_SDPA, -2),
    "aten::_flash_attention_forward": (_SDPA, 1),
    "aten::_efficient_attention_forward": (_SDPA, 1),
    "aten::_native_multi_head_attention": (_SDPA, 1),
    "aten::_safe_softmax": (_SDPA, None),
    "aten::_softmax": (_SOFTMAX, None),
    "packattn::row_indices": (_FLASH, 1),
    "flash_attn::_flash_attn_forward": (_FLASH, 1),
    "flash_attn_3::_flash_attn_forward": (_FLASH, 1),
}
_MASKS = ("attn_mask", "attn_bias", "bias")
_OWN_BOUNDARIES = ("cu_seqlens_q", "cum_seq_q")
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)

_unwatched, _lock = dict(_OPS), threading.Lock()


def watch() -> None:
    """Each block calls this, since another library's ops exist only once it is imported."""
    with _lock:
        for name, (what, axis) in list(_unwatched.items()):
            watcher = functools.partial(_note_op, what, axis)
            if torch_private.watch_op(name, watcher, when=block.open_blocks):
                del _unwatched[name]


@torch_private.disable_dynamo
def _note_op(what: str, axis: int | None, arguments: dict[str, Any], result: Any) -> None:
    if axis is None:
        bypass = _of_softmax(what, result, arguments["dim"])
    else:
        bypass = _of_fused(what, axis, arguments)
    if bypass is not None:
        _note(bypass)


def _note(bypass: Bypass) -> None:
    """A recomputation was judged in its forward, and the `torch` backend keeps documents apart."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if not (
        bypass.sees_previous.is_meta
        or torch_private.in_backward()
        or torch_backend.forward.__code__ in frames
    ):
        block.note_bypass(bypass)


def _of_fused(what: str, axis: int, arguments: dict[str, Any]) -> Bypass | None:
    key: Tensor = arguments["key" if "key" in arguments else "k"]
    if key.is_nested or any(arguments.get(name) is not None for name in _OWN_BOUNDARIES):
        return None
    rows, length = key.shape[0], key.shape[axis]
    mask = next((arguments[name] for name in _MASKS if arguments.get(name) is not None), None)
    if mask is None or mask.shape[-2:] != (length, length):
        return Bypass(what, key.new_ones((), dtype=torch.bool).expand(rows, length))
    weights = mask.detach().diagonal(-1, -2, -1)
    weights = weights if mask.dtype == torch.bool else weights.float().exp()
    return Bypass(what, _by_row(weights > 0).expand(rows if mask.ndim != 3 else -1, -1))


def _of_softmax(what: str, p: Tensor, dim: int | None) -> Bypass | None:
    if p.is_nested or p.ndim < 2 or dim is None or p.shape[dim] < 2:
        return None
    keys = dim % p.ndim
    for queries in (keys - 1, keys + 1):
        # A sink is one more key.
        if 0 <= queries < p.ndim and 1 < p.shape[queries] <= p.shape[keys] <= p.shape[queries] + 1:
            square = p.detach().movedim((queries, keys), (-2, -1))[..., : p.shape[queries]]
            previous, following = (square.diagonal(offset, -2, -1) > 0 for offset in (-1, 1))
            has_no_heads = what == _SOFTMAX and p.ndim < 4  # then only a causal mask gives it away
            return Bypass(what, _by_row(previous), following.any() if has_no_heads else None)
    if p.ndim == 2:  # a router's
        return None
    true = p.new_ones((), dtype=torch.bool)  # some of the queries, and there is no telling which
    return Bypass(what, true.expand(1, p.shape[keys]), true)


def _by_row(subdiagonal: Tensor) -> Tensor:
    """From `[rows, ..., length - 1]` to `[rows, length]`."""
    padded = F.pad(torch.atleast_2d(subdiagonal), (1, 0))
    return padded.unsqueeze(1).flatten(1, -2).any(1)


def trace(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `func` under Dynamo. If it is attention, the graph will note so each time it runs."""
    if func is torch.ops.higher_order.flex_attention:
        return func(_noting(args[0], _of_flex(*args[:5])), *args[1:], **kwargs)
    result = func(*args, **kwargs)
    if func not in _SOFTMAXES:
        return result
    bypass = _of_softmax(_SOFTMAX, result, args[1] if args[1:] else kwargs.get("dim"))
    return result if bypass is None else _noting(result, bypass)


def _of_flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any) -> Bypass:
    from torch.nn.attention.flex_attention import create_mask

    def unmasked(row: Tensor, head: Tensor, key: Tensor, _: Tensor) -> Tensor:
        at = row, head, key + 1, key
        allowed: Tensor = block_mask[-1](*at) & (score_mod(q.new_zeros(()), *at).exp() > 0)
        return allowed

    rows, heads, length = q.shape[0], q.shape[1], k.shape[2]
    return Bypass(
        _FLEX, _by_row(create_mask(unmasked, rows, heads, length - 1, 1, q.device)[..., 0])
    )


def _noting(result: Tensor, bypass: Bypass) -> Tensor:
    """The op returns 0. Adding that keeps the compiler from removing the op as dead code."""
    zero: Tensor = torch.ops.packattn.note_bypass(*bypass)
    return result + zero


def _note_in_graph(what: str, sees_previous: Tensor, is_doubtful: Tensor | None) -> Tensor:
    # Copies, since the graph reuses its buffers.
    doubt = None if is_doubtful is None else is_doubtful.clone()
    _note(Bypass(what, sees_previous.clone(), doubt))
    return sees_previous.new_zeros(())


ops.register(
    "note_bypass",
    "(str what, Tensor sees_previous, Tensor? is_doubtful) -> Tensor",
    _note_in_graph,
    lambda what, sees_previous, is_doubtful: sees_previous.new_zeros(()),
    torch.Tag.cudagraph_unsafe,
)
