"""The `torch.library` ops, their fakes, and autograd.

Eager calls on plain tensors go straight from an `autograd.Function` to the backend, because this
path runs once a layer and the dispatcher would double its host time. Anything that has to see the
call (`torch.compile`, fake tensors, selective checkpointing) gets the registered ops instead. Both
routes run the same functions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packattn import backends
from packattn.backends import gpu, triton
from packattn.backends.protocol import Call, empty_results
from packattn.offsets import check_offsets

_TENSORS = Call._fields.index("scale")  # the fields before this one are tensors or None
_SLOPES, _SINKS = map(Call._fields.index, ("alibi_slopes", "sinks"))
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor? q_used, Tensor? kv_offsets, "
    "Tensor? kv_used, Tensor? alibi_slopes, Tensor? sinks, Tensor? dropout_seed, float scale, "
    "SymInt window_left, SymInt window_right, float softcap, float dropout_p, bool deterministic"
)


def attend(call: Call, backend: str) -> tuple[Tensor, Tensor]:
    """The output and the LSE, attached to the autograd graph."""
    if not _is_watched(call.q):
        return _apply(call.q, call.k, call.v, call.sinks, call, backend)
    results: tuple[Tensor, Tensor] = torch.ops.packattn.flash_attn_forward(*call, backend)
    return results


def own_offsets(offsets: Tensor, used: Tensor | None, x: Tensor, tokens: int, name: str) -> Tensor:
    """A checked int32 copy of `offsets` on the device of `x`, whose `tokens` they divide.

    Being a copy, it is safe from a caller who reuses the tensor before the backward runs.
    """
    function = torch.ops.packattn.own_offsets if _is_watched(x) else _own_offsets
    copy: Tensor = function(offsets, used, x.device, tokens, x.shape[-3], name)
    return copy


def _is_watched(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def _own_offsets(
    offsets: Tensor,
    used: Tensor | None,
    device: torch.device,
    tokens: int,
    row_length: int,
    name: str,
) -> Tensor:
    if offsets.is_cuda and offsets.device == device and triton.why_unusable(device) is None:
        return triton.checked_offsets(offsets, used, tokens, row_length)
    if not offsets.is_cuda and gpu.driver.is_capturing(device):
        raise RuntimeError(
            f"{name} is on the host, so a CUDA graph would replay these boundaries for ever. "
            f"Pass a tensor on {device}, and overwrite it in place between replays"
        )
    check_offsets(offsets, used, tokens, row_length, name)
    return offsets.to(device, torch.int32, copy=True, memory_format=torch.contiguous_format)


def _forward(call: Call, name: str) -> tuple[Tensor, Tensor]:
    backend = backends.choose(name, call)
    if call.q.numel() and call.k.numel():
        return backend.forward(call)
    out, lse = empty_results(call.q, call.v)
    return out.zero_(), lse.fill_(-torch.inf)


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    call = Call._make(arguments[:-1])
    if not (call.q.numel() and call.k.numel()):
        return [gradient.zero_() for gradient in _empty_gradients(call)]
    backend = backends.choose(arguments[-1], call)
    d_lse = None if d_lse is None else d_lse.contiguous()
    gradients = backend.backward(call, out.contiguous(), lse.contiguous(), d_out, d_lse)
    return [gradient for gradient in gradients if gradient is not None]


def _empty_gradients(call: Call) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (call.q, call.k, call.v, call.sinks) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.scalars = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    return _gradients(out, lse, d_out, d_lse, (*tensors, *ctx.scalars))


def _gradients(
    out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """One for each of `arguments`, which are a call's fields and the backend's name."""
    if d_out is None:
        d_out = torch.zeros_like(out)
    # With create_graph=True, the op leaves a node that refuses to be differentiated.
    through_op = _is_watched(out) or torch.is_grad_enabled()
    function = torch.ops.packattn.flash_attn_backward if through_op else _backward
    d_q, d_k, d_v, *d_sinks = function(out, lse, d_out, d_lse, *arguments)
    gradients = [d_q, d_k, d_v, *[None] * (len(Call._fields) - 2)]
    if d_sinks:
        gradients[_SINKS] = d_sinks[0]
    return tuple(gradients)


def _refuse_second_derivative(ctx: Any, *gradients: object) -> None:
    raise RuntimeError(
        "packattn's kernels have no second derivative. For one, pass backend='reference'"
    )


class _Attention(torch.autograd.Function):
    """Autograd's time grows with the arguments, so only those with a gradient stand alone."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call, backend: str
    ) -> tuple[Tensor, Tensor]:
        out, lse = _forward(call, backend)
        ctx.save_for_backward(out, lse, q, k, v, call.alibi_slopes, sinks)
        ctx.own = call[3:_SLOPES], call[_SINKS + 1 :], backend  # no caller can change these
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, q, k, v, slopes, sinks = ctx.saved_tensors
        slots, rest, backend = ctx.own
        arguments = q, k, v, *slots, slopes, sinks, *rest, backend
        gradients = _gradients(out, lse, d_out, d_lse, arguments)
        return *gradients[:3], gradients[_SINKS], None, None


# `Function.apply` only unwraps the tensors of `torch.func`, whose calls take the ops instead.
_apply: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, _Attention).apply


def _register(name: str, schema: str, real: Any, fake: Any) -> None:
    torch.library.define(f"packattn::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"packattn::{name}", "default", real)
    torch.library.register_fake(f"packattn::{name}", fake)


_register(
    "own_offsets",
    "(Tensor offsets, Tensor? used, Device device, SymInt tokens, SymInt row_length, str name)"
    " -> Tensor",
    _own_offsets,
    lambda offsets, used, device, *_: torch.empty(offsets.shape, dtype=torch.int32, device=device),
)
# TRL's selective checkpointing keeps an op's output only if "flash_attn" is in its name.
_register(
    "flash_attn_forward",
    f"({_CALL}, str backend) -> (Tensor, Tensor)",
    lambda *arguments: _forward(Call._make(arguments[:-1]), arguments[-1]),
    lambda q, k, v, *_: empty_results(q, v),
)
_register(
    "flash_attn_backward",
    f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_CALL}, str backend) -> Tensor[]",
    _backward,
    lambda *arguments: _empty_gradients(Call._make(arguments[4:-1])),
)
torch.library.register_autograd("packattn::flash_attn_forward", _differentiate, setup_context=_save)
torch.library.register_autograd("packattn::flash_attn_backward", _refuse_second_derivative)
