"""The accuracy check of the tests, `packattn check`, `packattn tune` and the benchmarks.

Each entry of the output and the gradients must meet FlashAttention's rule: its error against the
dense reference is at most twice the worst error of plain torch in the same dtype. Plain torch can
be exact by luck, so a rounding or so of the largest entry is allowed as well.

A kernel that loses one key of hundreds meets this rule. `counting` catches that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from packattn.backend_checks.blocked_reference import dense
from packattn.backend_checks.config import BackendConfig, Inputs, Mismatch, Results
from packattn.layout import Boundaries

# The allowed error, in roundings of the largest entry. Kernels sum in float32, so in the wider
# dtypes the order of the sums shows.
_ROUNDINGS = {torch.bfloat16: 1, torch.float16: 1, torch.float32: 16, torch.float64: 64}
_FLOAT32_TOLERANCE = 1e-4  # between two float32 computations, such as those of the LSE
# The allowed error, relative to a token's norm. In 16 bits this is four units in the last place.
_TOKEN_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 1e-4}


def check(config: BackendConfig, layout: Boundaries, tokens: int, **options: Any) -> None:
    inputs = config.inputs(tokens)
    compare(config.run(inputs, layout, **options), inputs, layout, **options)


def compare(results: Results, inputs: Inputs, layout: Boundaries, **options: Any) -> None:
    """Against float64 on the CPU. Raises `Mismatch`. The options are those of `attention`."""
    compare_with(partial(dense, inputs, layout, **options), results, inputs)


def compare_with(
    reference: Callable[[torch.dtype], Results], results: Results, inputs: Inputs
) -> None:
    """Against any `reference`, which computes in the dtype that it is given."""
    exact = reference(torch.float64)
    lse = exact.pop("lse")
    _require_accurate(results, exact, inputs, reference)
    require_close("lse", results["lse"], lse, _FLOAT32_TOLERANCE * _size(lse))


def compare_large(results: Results, inputs: Inputs, layout: Boundaries, *, causal: bool) -> float:
    """`compare` for a benchmark's pack of standard normal inputs, with a further bound.

    The reference runs in float32 on the inputs' device, for speed. The LSE is left out, since most
    libraries do not return it. Late in a long document all values are small beside the largest
    entry, so each token's error is also bounded relative to its norm. Returns the worst of those.
    """
    reference = partial(dense, inputs, layout, device=inputs.q.device, causal=causal)
    exact = reference(torch.float32)
    del exact["lse"]
    _require_accurate(results, exact, inputs, reference)
    tolerance = _TOKEN_TOLERANCES[inputs.q.dtype]
    return max(_worst_token(name, results[name], exact[name], tolerance) for name in exact)


def _require_accurate(
    results: Results, exact: Results, inputs: Inputs, reference: Callable[[torch.dtype], Results]
) -> None:
    dtype = inputs.q.dtype
    plain = cache(lambda: reference(dtype))
    rounding = _ROUNDINGS[dtype] * torch.finfo(dtype).eps
    if exact["out"].dtype == torch.float32:  # the reference's own error counts too
        rounding = max(rounding, _FLOAT32_TOLERANCE)
    for name, expected in exact.items():
        found, bound = results[name].to(expected.device), rounding * _size(expected)
        # Most results are within the rounding alone, and need no run of plain torch.
        if found.shape != expected.shape or not _largest(found - expected) <= bound:
            require_close(name, found, expected, bound + 2 * _largest(plain()[name] - expected))


def require_close(name: str, found: Tensor, expected: Tensor, bound: float) -> None:
    found = found.to(expected.device)
    if found.shape != expected.shape:
        raise Mismatch(f"{name} has shape {list(found.shape)}, not {list(expected.shape)}")
    wrong = ~((found == expected) | ((found - expected).abs() <= bound))
    if wrong.any():
        # Not `nonzero`, whose list of indices is six times the size of a float32 tensor.
        first = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
        at = tuple(map(int, first))
        raise Mismatch(
            f"{name}{list(at)} is {found[at]:.6g}, and should be within {bound:.2g} of "
            f"{expected[at]:.6g}; {int(wrong.sum())} entries are wrong"
        )


def _worst_token(name: str, found: Tensor, expected: Tensor, tolerance: float) -> float:
    """A token's error is relative to its own norm, or to the typical token's if that is larger."""
    norms = expected.flatten(1).norm(dim=1)
    # With documents of one token, dq and dk are 0 throughout. The inputs are of order 1.
    typical = float(norms.square().mean().sqrt()) or expected[0].numel() ** 0.5
    error, token = ((found - expected).flatten(1).norm(dim=1) / norms.clamp(min=typical)).max(0)
    if not error <= tolerance:
        raise Mismatch(
            f"{name} of token {int(token)} is off by {float(error):.2g} of its norm, and "
            f"rounding explains {tolerance:.2g}"
        )
    return float(error)


def _size(x: Tensor) -> float:
    return max(_largest(x.nan_to_num(neginf=0)), 1.0)


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0
