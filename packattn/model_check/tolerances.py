"""How results are compared, and how much rounding may separate them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Tolerances(NamedTuple):
    """Relative errors that rounding alone can cause."""

    same_shape: float  # between outputs of batches of one shape, which round alike
    output: float
    loss: float  # a mean, in which rounding errors cancel
    gradient: float  # rounding can flip a ReLU or a choice of expert, which changes it by a step


_BY_DTYPE = {
    torch.bfloat16: Tolerances(1e-3, 0.1, 0.03, 0.3),
    torch.float16: Tolerances(2e-4, 0.02, 0.01, 0.1),
    torch.float32: Tolerances(1e-5, 1e-3, 1e-4, 1e-2),
    torch.float64: Tolerances(1e-7, 1e-5, 1e-5, 1e-3),
}
FLOAT32 = _BY_DTYPE[torch.float32]


def tolerances_of(model: nn.Module, device: torch.device) -> Tolerances:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has as many bits
    return max(_BY_DTYPE.get(dtype, _BY_DTYPE[torch.bfloat16]) for dtype in dtypes)


def relative_error(a: Tensor, b: Tensor) -> float:
    """Relative to the spread of `b`, since an offset common to all logits means nothing."""
    if a.numel() != b.numel():
        return math.inf
    a, b = a.flatten(), b.flatten()
    masked = (a == -math.inf) & (b == -math.inf)
    a, b = a[~masked].double(), b[~masked].double()
    return _ratio((a - b).norm(), (b - b.mean() if len(b) > 1 else b).norm())


def gradient_error(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, *, together: bool
) -> tuple[float, str]:
    """The relative error of the worst parameter, or of all `together`, and the worst one's name."""
    norms = torch.stack([x.norm().double() for x in expected.values()])
    errors = torch.stack([(found[name] - x).norm().double() for name, x in expected.items()])
    # A gradient that should be 0, such as that of the keys' bias, is all rounding.
    scales = norms.clamp(min=tolerance * float(norms.square().mean().sqrt()))
    worst, name = max(zip(map(_ratio, errors, scales), expected, strict=True))
    return _ratio(errors.norm(), norms.norm()) if together else worst, name


def _ratio(error: Tensor, scale: Tensor) -> float:
    ratio = float(error / scale.clamp(min=1e-30))
    return math.inf if math.isnan(ratio) else ratio
