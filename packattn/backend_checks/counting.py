"""The counting probe: shows exactly which pairs of query and key each pass visited.

With q or k at zero, a query that sees `n` keys gives each the probability `1 / n`. One-hot inputs
send each pair to one channel of the head dim, and a factor of `n` makes it add about 1 there. So an
extra or missing pair is far larger than the rounding error, which would hide it on random inputs.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backend_checks.accuracy import require_close
from packattn.backend_checks.blocked_reference import dense
from packattn.backend_checks.config import BackendConfig, Inputs
from packattn.layout import Boundaries

_TOLERANCE = 0.25  # pairs


def check(
    config: BackendConfig,
    layout: Boundaries,
    tokens: int,
    kv_tokens: int | None = None,
    **options: Any,
) -> None:
    options = options | {"scale": 1.0}
    zero = config.inputs(tokens, kv_tokens).map(torch.zeros_like)
    keys_seen = dense(zero, layout, torch.float64, **options)["lse"].exp().T[:, :, None]
    n = keys_seen.to(zero.q)

    # For dQ and dK, values of alternating sign keep each pair's term of dS away from 0.
    signs, d_out = zero.v.clone(), zero.d_out.clone()
    signs[0::2, :, 0], signs[1::2, :, 0], d_out[:, :, :1] = 1, -1, n
    probes = {
        ("out", "dv"): Inputs(zero.q, zero.k, _one_hot(zero.v), _one_hot(zero.d_out) * n),
        ("dq",): Inputs(zero.q, _one_hot(zero.k), signs, d_out),
        ("dk",): Inputs(_one_hot(zero.q), zero.k, signs, d_out),
    }
    for names, inputs in probes.items():
        found = config.run(inputs, layout, **options)
        expected = dense(inputs, layout, torch.float64, **options)
        for name in names:
            factor = keys_seen if name == "out" else 1
            counts = found[name].cpu() * factor, expected[name] * factor
            require_close(f"the count of pairs in {name}", *counts, _TOLERANCE)


def _one_hot(like: Tensor) -> Tensor:
    tokens, heads, head_dim = like.shape
    channel = torch.arange(tokens)[:, None] + torch.arange(heads)
    return F.one_hot(channel % head_dim, head_dim).to(like)
