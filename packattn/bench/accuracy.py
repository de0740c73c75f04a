"""The check that a contender passes before it is timed."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

import torch

from packattn.api import reference_attention
from packattn.bench.case import Answer, Case, Inputs

# Of one token's relative error. The 16-bit limits are four units in the last place.
TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 1e-4}
_SCORES_AT_ONCE = {"cuda": 1 << 27}
_FEW_SCORES = 1 << 21


class WrongAnswer(Exception):
    pass


def expected_answer(case: Case, inputs: Inputs) -> Answer:
    """The dense reference in float32, a block of queries at a time to bound memory."""
    q, k, v, d_out = (x.float() for x in inputs)
    answer = Answer(*map(torch.zeros_like, (q, q, k, v)))
    for q_offsets, kv_offsets in _blocks(case):
        queries, keys = (slice(offsets[0], offsets[-1]) for offsets in (q_offsets, kv_offsets))
        part = [x.detach().requires_grad_() for x in (q[queries], k[keys], v[keys])]
        out = reference_attention(
            part[0], part[1], part[2], [offset - queries.start for offset in q_offsets],
            cu_seqlens_k=[offset - keys.start for offset in kv_offsets], causal=case.causal,
        )  # fmt: skip
        d_q, d_k, d_v = torch.autograd.grad(out, part, d_out[queries])
        answer.out[queries], answer.d_q[queries] = out.detach(), d_q
        answer.d_k[keys] += d_k
        answer.d_v[keys] += d_v
    return answer


def _blocks(case: Case) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets of queries and of their keys: several short documents, or part of a long one."""
    scores = _SCORES_AT_ONCE.get(case.device.type, _FEW_SCORES) // case.heads
    offsets, at = case.offsets, 0
    while at < len(case.lengths):
        stop = bisect.bisect_right(offsets, offsets[at] + math.isqrt(scores) // 2)
        if stop > at + 1:
            yield offsets[at:stop], offsets[at:stop]
            at = stop - 1
            continue
        first, last = offsets[at : at + 2]
        step = max(scores // (last - first), 1)
        for start in range(first, last, step):
            end = min(start + step, last)
            yield [start, end], [first, end if case.causal else last]
        at += 1


def check(answer: Answer, expected: Answer, dtype: torch.dtype) -> float:
    """The largest error of any token. Raises `WrongAnswer` if that is more than rounding.

    A token's error is relative to its own norm, or to the typical token's if that is larger. So a
    mistake at one boundary is not averaged away over the pack.
    """
    worst = 0.0
    for name, got, want in zip(Answer._fields, answer, expected, strict=True):
        if got.shape != want.shape:
            raise WrongAnswer(f"{name} has shape {list(got.shape)}, not {list(want.shape)}")
        norms = want.flatten(1).norm(dim=1)
        # With documents of one token, d_q and d_k are 0 throughout; the inputs are of order 1.
        typical = float(norms.square().mean().sqrt()) or want[0].numel() ** 0.5
        errors = (got.detach().float() - want).flatten(1).norm(dim=1) / norms.clamp(min=typical)
        error, token = errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max(0)
        if error > TOLERANCES[dtype]:
            raise WrongAnswer(
                f"{name} of token {int(token)} is off by {float(error):.2g} of its norm, and "
                f"rounding explains {TOLERANCES[dtype]:.2g}"
            )
        worst = max(worst, float(error))
    return worst
