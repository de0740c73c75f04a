"""The `torch.library` ops, their fakes, and autograd.

Eager calls on plain tensors go straight from an `autograd.Function` to the backend, because this
path runs once a layer and the dispatcher would double its host time. Anything that traces the call
(`torch.compile`, fake tensors, selective checkpointing) gets the registered ops instead. Both
routes run the same functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from packattn import backends, schema
from packattn.backends import gpu, triton
from packattn.backends.call import DIFFERENTIABLE, Call
from packattn.backends.protocol import Backend, Gradients, empty_results
from packattn.offsets import check_offsets
from packattn.torch_private import (
    count_dispatch_modes,
    in_forward_mode,
    is_functorch_active,
    is_jit_tracing,
    register_autograd,
)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the LSE, attached to the autograd graph."""
    if is_jit_tracing():  # it would record the offsets as constants
        raise RuntimeError("torch.jit.trace cannot record packattn's kernels. Use torch.export")
    if not _is_traced(call.q):
        return attend_eagerly(call.q, call.k, call.v, call.sinks, call, backend_for(call))
    results: tuple[Tensor, Tensor] = torch.ops.packattn.flash_attn_forward(*call)
    return results


def own_offsets(
    cu_seqlens: Tensor, seqused: Tensor | None, x: Tensor, tokens: int, name: str
) -> Tensor:
    """A checked int32 copy of `cu_seqlens` on the device of `x`, whose `tokens` they divide.

    Being a copy, it is safe from a caller who reuses the tensor before the backward runs.
    """
    function = torch.ops.packattn.own_offsets if _is_traced(x) else _own_offsets
    copy: Tensor = function(cu_seqlens, seqused, x.device, tokens, x.shape[-3], name)
    return copy


def is_eager(q: Tensor) -> bool:
    """Whether `attend` would call `attend_eagerly`."""
    return not (_is_traced(q) or is_jit_tracing())


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or count_dispatch_modes() > 0
        or is_functorch_active()
    )


def _own_offsets(
    cu_seqlens: Tensor,
    seqused: Tensor | None,
    device: torch.device,
    tokens: int,
    row_length: int,
    name: str,
) -> Tensor:
    if cu_seqlens.is_cuda and cu_seqlens.device == device and triton.why_unusable(device) is None:
        return triton.checked_offsets(cu_seqlens, seqused, tokens, row_length)
    if not cu_seqlens.is_cuda and gpu.driver.is_capturing(device):
        raise RuntimeError(
            f"{name} is on the host, so a CUDA graph would replay these boundaries for ever. "
            f"Pass a tensor on {device}, and overwrite it in place between replays"
        )
    check_offsets(cu_seqlens, seqused, tokens, row_length, name)
    return cu_seqlens.to(device, torch.int32, copy=True, memory_format=torch.contiguous_format)


def _row_indices(k: Tensor) -> Tensor:
    return torch.arange(k.shape[0] + 1, device=k.device)


class _NoWork:
    """In place of a backend, for a call with no queries or no keys."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse = empty_results(call.q, call.v)
        return out.zero_(), lse.fill_(-torch.inf)

    def backward(self, call: Call, *saved: Tensor | None) -> Gradients:
        return Gradients(*(gradient.zero_() for gradient in _empty_gradients(call)))


_Runner: TypeAlias = Backend | _NoWork


def backend_for(call: Call) -> _Runner:
    backend = backends.choose(call)  # an empty call is refused as any other would be
    return backend if call.q.numel() and call.k.numel() else _NoWork()


def _backward(
    backend: _Runner, call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    d_lse = None if d_lse is None else d_lse.contiguous()
    return backend.backward(call, out.contiguous(), lse.contiguous(), d_out, d_lse)


def _empty_gradients(call: Call) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in attrgetter(*DIFFERENTIABLE)(call) if x is not None]


class _CallSaver:
    """Keeps a call for its backward: the named tensors by `save_for_backward`, the rest on ctx."""

    def __init__(self, names: Iterable[str]) -> None:
        saved = tuple(names)
        rest = tuple(name for name in Call._fields if name not in saved)
        self._saved_of = itemgetter(*map(Call._fields.index, saved))
        self._rest_of = itemgetter(*map(Call._fields.index, rest))
        self._in_field_order = itemgetter(*map((*saved, "out", "lse", *rest).index, Call._fields))

    def save(
        self, ctx: Any, call: Call, results: tuple[Tensor, Tensor], backend: _Runner | None = None
    ) -> None:
        """With no `backend`, the backward chooses one again."""
        ctx.save_for_backward(*self._saved_of(call) + results)
        ctx.rest, ctx.backend = self._rest_of(call), backend
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        call = tuple.__new__(Call, self._in_field_order(saved + ctx.rest))
        out, lse = saved[-2:]
        if d_out is None:
            d_out = torch.zeros_like(out)
        # With create_graph=True, the op leaves a node that refuses to be differentiated.
        if _is_traced(out) or torch.is_grad_enabled() or in_forward_mode():
            return Gradients(*torch.ops.packattn.flash_attn_backward(out, lse, d_out, d_lse, *call))
        return _backward(ctx.backend or backend_for(call), call, out, lse, d_out, d_lse)


# No caller can overwrite these, so an eager call spares them autograd's version checks.
_OWN_TENSORS = {"cu_seqlens_q", "seqused_q", "cu_seqlens_k", "seqused_k", "dropout_seed", "tree"}
_eager_saver = _CallSaver(name for name in schema.TENSOR_FIELDS if name not in _OWN_TENSORS)
_op_saver = _CallSaver(schema.TENSOR_FIELDS)


class _AttentionFunction(torch.autograd.Function):
    """Autograd's time grows with the arguments, so only those with a gradient stand alone."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        call: Call,
        backend: _Runner,
    ) -> tuple[Tensor, Tensor]:
        results = backend.forward(call)
        _eager_saver.save(ctx, call, results, backend)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        return *_eager_saver.backward(ctx, d_out, d_lse), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: object) -> NoReturn:
        refuse_forward_mode()


# `Function.apply` only unwraps the tensors of `torch.func`, whose calls take the ops instead.
attend_eagerly: Callable[..., tuple[Tensor, Tensor]]
attend_eagerly = super(torch.autograd.Function, _AttentionFunction).apply


def _forward_op(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    return backend_for(call).forward(call)


def _backward_op(
    out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *fields: Any
) -> list[Tensor]:
    call = Call(*fields)
    gradients = _backward(backend_for(call), call, out, lse, d_out, d_lse)
    return [gradient for gradient in gradients if gradient is not None]


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _op_saver.save(ctx, Call(*inputs), output)


def _differentiate_op(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    gradients = _op_saver.backward(ctx, d_out, d_lse)._asdict()
    return tuple(gradients.get(name) for name in Call._fields)


def _refuse_second_derivative(ctx: Any, *gradients: object) -> NoReturn:
    raise RuntimeError(
        "packattn's kernels have no second derivative. For one, pass backend='reference'"
    )


def refuse_forward_mode() -> NoReturn:
    raise NotImplementedError(
        "packattn's kernels have no forward-mode derivative, which jvp, jacfwd and hessian need. "
        "For one, pass backend='reference'"
    )


def _check_no_tangent(*tensors: Tensor) -> None:
    if in_forward_mode() and any(unpack_dual(x).tangent is not None for x in tensors):
        refuse_forward_mode()


def _one_call_a_sample(
    op: Callable[..., Any], info: Any, in_dims: tuple[int | None, ...], *args: Any
) -> tuple[Any, int]:
    """The rule for `vmap`."""

    def sample(i: int) -> Iterable[Any]:
        for x, dim in zip(args, in_dims, strict=True):
            # The kernels read offsets and per-head values with no strides.
            yield x if dim is None else x.select(dim, i).contiguous()

    results = [op(*sample(i)) for i in range(info.batch_size)]
    return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0


def register(name: str, signature: str, real: Any, fake: Any, *tags: torch.Tag) -> None:
    torch.library.define(f"packattn::{name}", signature, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(f"packattn::{name}", "default", real)
    torch.library.register_fake(f"packattn::{name}", fake)


register(
    "own_offsets",
    schema.OWN_OFFSETS,
    _own_offsets,
    lambda offsets, used, device, *_: torch.empty(offsets.shape, dtype=torch.int32, device=device),
)
# For attention over whole rows of `k`. It is an op so that `packed` can see that attention.
register("row_indices", "(Tensor k) -> Tensor", _row_indices, _row_indices)
# TRL's selective checkpointing keeps an op's output only if "flash_attn" is in its name.
register(
    "flash_attn_forward",
    schema.FORWARD,
    _forward_op,
    lambda q, k, v, *_: empty_results(q, v),
)
register(
    "flash_attn_backward",
    schema.BACKWARD,
    _backward_op,
    lambda out, lse, d_out, d_lse, *fields: _empty_gradients(Call(*fields)),
)
register_autograd("packattn::flash_attn_forward", _check_no_tangent, _save_op, _differentiate_op)
register_autograd(
    "packattn::flash_attn_backward", _check_no_tangent, lambda *_: None, _refuse_second_derivative
)
for _op in torch.ops.packattn.flash_attn_forward, torch.ops.packattn.flash_attn_backward:
    torch.library.register_vmap(_op.default, partial(_one_call_a_sample, _op))
