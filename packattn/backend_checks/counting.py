"""The counting probe: shows exactly which pairs of query and key each pass visited.

With q or k at zero, a query that sees `n` keys gives each the weight `1 / n`. One-hot rows sort the
pairs into channels, and a factor of `n` makes each pair add about 1 to its channel. So a pair too
many or too few stands far above the rounding, where in a plain output it would drown.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.backend_checks.accuracy import dense, require_close
from packattn.backend_checks.config import BackendConfig, Inputs
from packattn.layout import Boundaries

_A_QUARTER_OF_A_PAIR = 0.25


def check(
    config: BackendConfig,
    layout: Boundaries,
    tokens: int,
    kv_tokens: int | None = None,
    **options: Any,
) -> None:
    options = options | {"scale": 1.0}
    zero = Inputs(*map(torch.zeros_like, config.inputs(tokens, kv_tokens)[:4]))
    seen = dense(zero, layout, torch.float64, **options)["lse"].exp().T[:, :, None]
    n = seen.to(zero.q)

    # For dQ and dK, values of alternating sign keep each pair's term of dS away from 0.
    signs, weight = zero.v.clone(), zero.d_out.clone()
    signs[0::2, :, 0], signs[1::2, :, 0], weight[:, :, :1] = 1, -1, n
    probes = {
        ("out", "dv"): Inputs(zero.q, zero.k, _one_hot(zero.v), _one_hot(zero.d_out) * n),
        ("dq",): Inputs(zero.q, _one_hot(zero.k), signs, weight),
        ("dk",): Inputs(_one_hot(zero.q), zero.k, signs, weight),
    }
    for names, inputs in probes.items():
        found = config.run(inputs, layout, **options)
        expected = dense(inputs, layout, torch.float64, **options)
        for name in names:
            factor = seen if name == "out" else 1
            counts = found[name].cpu() * factor, expected[name] * factor
            require_close(f"the count of pairs in {name}", *counts, _A_QUARTER_OF_A_PAIR)


def _one_hot(like: Tensor) -> Tensor:
    tokens, heads, dim = like.shape
    channel = torch.arange(tokens)[:, None] + torch.arange(heads)
    return F.one_hot(channel % dim, dim).to(like)
