"""A negative or zero scale, through every path of the CUDA kernels.

The forward takes row_max before it scales, and masks with minus infinity. So both need care.
"""

import pytest
import torch

from packattn import Layout
from tests.contract.helpers import matches_reference

pytestmark = pytest.mark.targets(only=["cuda"])

# Each is the lengths, then the options. 300 tokens need a second pass for dQ, and 800 use dq_accum.
PATHS = {
    "short": ([1, 5, 40, 64], {}),
    "long": ([300, 7], {}),
    "window": ([300, 7], {"causal": False, "window": (70, 9)}),
    "dq_accum": ([7, 800], {"deterministic": False}),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.bfloat16, 64), (torch.float16, 128)], ids=str
)
@pytest.mark.parametrize("scale", [-2.0, -0.125, 0.0, -0.0])
def test_a_scale_that_is_not_positive(target, scale, dtype, head_dim, path):
    """At -2 the scores span so much that a softmax with the wrong row_max would overflow."""
    config, (lengths, options) = target.config(dtype=dtype, head_dim=head_dim), PATHS[path]
    inputs, layout = config.inputs(sum(lengths) + 3), Layout.from_lengths(lengths)
    results = matches_reference(config, inputs, layout, scale=scale, **options)
    if scale == 0:
        assert not results["dq"].any()
        assert not results["dk"].any()
