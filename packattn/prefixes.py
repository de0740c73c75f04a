"""Shared prefixes, as two calls of the ordinary kernels.

              keys: prefix  a  b
    prefix          1       .  .        1: each part attends to itself, causally
    response a      2       1  .        2: a group's responses attend to all of its prefix
    response b      2       .  1

The outputs merge through their LSE. Given the merged output and LSE, each call's backward yields
its own terms of the whole softmax's gradient, so the two partial outputs are not kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from packattn.arguments import build_call
from packattn.backends.protocol import Call
from packattn.layout import Prefixes


def own_call(call: Call, prefixes: Prefixes) -> Call:
    """Call 1. The kernels measure distances within a slot, so options that need one are refused."""
    if call.window_right != 0:
        raise ValueError(
            "shared prefixes need causal=True: a prefix that sees its response cannot be shared"
        )
    if call.alibi_slopes is not None:
        raise ValueError("alibi_slopes cannot be used with shared prefixes; repeat the prefix")
    if call.window_left >= 0 and call.window_left < prefixes.longest - 1:
        raise ValueError(
            f"with shared prefixes, window must cover a prefix and its response, here "
            f"{prefixes.longest} tokens, but it reaches {call.window_left} back; repeat the prefix"
        )
    return call._replace(window_left=-1)


def attend(own: Call, prefixes: Prefixes, backend: str) -> tuple[Tensor, Tensor]:
    shared = build_call(
        own.q, own.k, own.v, prefixes.queries, prefixes.keys, False, own.scale, None, own.softcap,
        None, None, own.dropout_p, own.deterministic,
    )  # fmt: skip
    results: tuple[Tensor, Tensor] = _Merged.apply(  # type: ignore[no-untyped-call]
        own.q, own.k, own.v, own.sinks, _rest(own), _rest(shared), backend
    )
    return results


_SINKS = Call._fields.index("sinks")


def _rest(call: Call) -> tuple[Any, ...]:
    """What lies between v and the sinks, and what follows them."""
    return tuple(call[3:_SINKS]), tuple(call[_SINKS + 1 :])


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        own: tuple[Any, ...],
        shared: tuple[Any, ...],
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        forward = torch.ops.packattn.flash_attn_forward
        own_out, own_lse = forward(q, k, v, *own[0], sinks, *own[1], backend)
        shared_out, shared_lse = forward(q, k, v, *shared[0], None, *shared[1], backend)
        lse = torch.logaddexp(own_lse, shared_lse)
        share = torch.where(shared_lse == -torch.inf, 0.0, torch.sigmoid(shared_lse - own_lse))
        share = share.T.reshape(*q.shape[:-1], 1)
        out = torch.lerp(own_out.to(lse.dtype), shared_out.to(lse.dtype), share)
        if out.dtype != q.dtype:  # compiled by torch 2.11, an idle cast here loses the gradient
            out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.rest = own, shared, backend
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        own, shared, backend = ctx.rest
        backward = torch.ops.packattn.flash_attn_backward
        first = backward(out, lse, d_out, d_lse, q, k, v, *own[0], sinks, *own[1], backend)
        second = backward(out, lse, d_out, d_lse, q, k, v, *shared[0], None, *shared[1], backend)
        d_q, d_k, d_v = (first[i] + second[i] for i in range(3))
        return d_q, d_k, d_v, None if sinks is None else first[3], None, None, None
