"""Shared prefixes, as two calls of the ordinary kernels.

              keys: prefix  a  b
    prefix          1       .  .        1: each part attends to itself, causally
    response a      2       1  .        2: a group's responses attend to all of its prefix
    response b      2       .  1

The outputs merge through their LSE. Given the merged output and LSE, each call's backward yields
its own terms of the whole softmax's gradient, so the two partial outputs are not kept.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from packattn import ops
from packattn.arguments import build_call
from packattn.backends.call import DIFFERENTIABLE, Call, SupportedOptions
from packattn.layout import Prefixes

# The kernels measure distance within a segment, so ALiBi, and a window that binds, would be wrong.
_SUPPORTS = SupportedOptions(
    "scale", "window_left", "window_right", "softcap", "sinks", "dropout_p", "dropout_seed",
    "deterministic",
)  # fmt: skip


def self_attention_call(call: Call, prefixes: Prefixes) -> Call:
    """Call 1, or an error if an option of `call` cannot be split over the two."""
    if call.window_right != 0:
        raise ValueError(
            "shared prefixes need causal=True: a prefix that sees its response cannot be shared"
        )
    if reason := _SUPPORTS.why_refused(call):
        raise ValueError(f"the layout has shared prefixes, so {reason}; repeat the prefix")
    if call.window_left >= 0 and call.window_left < prefixes.longest - 1:
        raise ValueError(
            f"with shared prefixes, window must cover a prefix and its response, here "
            f"{prefixes.longest} tokens, but it reaches {call.window_left} back; repeat the prefix"
        )
    return call._replace(window_left=-1)


def attend(own: Call, prefixes: Prefixes) -> tuple[Tensor, Tensor]:
    shared = _cross_attention_call(own, prefixes)
    function = _MergedAttention if torch.compiler.is_compiling() else _EagerMergedAttention
    results: tuple[Tensor, Tensor] = function.apply(  # type: ignore[no-untyped-call]
        own.q, own.k, own.v, own.sinks, _constants(own), _constants(shared)
    )
    return results


def _cross_attention_call(own: Call, prefixes: Prefixes) -> Call:
    """Call 2. It keeps every option of call 1 that is not replaced here."""
    cross = build_call(
        own.q, own.k, own.v, prefixes.queries, cu_seqlens_k=prefixes.keys, dropout_p=own.dropout_p
    )
    return own._replace(
        cu_seqlens_q=cross.cu_seqlens_q,
        seqused_q=cross.seqused_q,
        cu_seqlens_k=cross.cu_seqlens_k,
        seqused_k=cross.seqused_k,
        window_right=-1,
        dropout_seed=cross.dropout_seed,  # a mask of its own
        sinks=None,  # they count once, in call 1
    )


def _constants(call: Call) -> dict[str, Any]:
    """The fields that get no gradient."""
    return {name: getattr(call, name) for name in Call._fields if name not in DIFFERENTIABLE}


class _MergedAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        own: dict[str, Any],
        shared: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        forward = torch.ops.packattn.flash_attn_forward
        own_out, own_lse = forward(*Call(q, k, v, sinks=sinks, **own))
        shared_out, shared_lse = forward(*Call(q, k, v, **shared))
        lse = torch.logaddexp(own_lse, shared_lse)
        shared_weight = torch.where(
            shared_lse == -torch.inf, 0.0, torch.sigmoid(shared_lse - own_lse)
        )
        shared_weight = shared_weight.T.reshape(*q.shape[:-1], 1)
        out = torch.lerp(own_out.to(lse.dtype), shared_out.to(lse.dtype), shared_weight)
        if out.dtype != q.dtype:  # compiled by torch 2.11, a no-op cast here loses the gradient
            out = out.to(q.dtype)
        return out, lse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4], *output)
        ctx.constants = inputs[4:]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        own, shared = ctx.constants
        backward = torch.ops.packattn.flash_attn_backward
        first = backward(out, lse, d_out, d_lse, *Call(q, k, v, sinks=sinks, **own))
        second = backward(out, lse, d_out, d_lse, *Call(q, k, v, **shared))
        d_q, d_k, d_v = (first[i] + second[i] for i in range(3))
        return d_q, d_k, d_v, None if sinks is None else first[3], None, None


class _EagerMergedAttention(_MergedAttention):
    """Dynamo cannot trace a function that defines `jvp`."""

    @staticmethod
    def jvp(ctx: Any, *tangents: object) -> NoReturn:
        ops.refuse_forward_mode()
