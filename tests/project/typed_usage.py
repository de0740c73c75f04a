"""What a user's type checker infers. `make lint` checks this file with mypy; nothing runs it."""

from torch import Tensor
from typing_extensions import assert_type

import packattn


def results(x: Tensor, flag: bool) -> None:
    layout = packattn.Layout.from_lengths([2, 3])
    assert_type(packattn.attention(x, x, x, layout), Tensor)
    assert_type(packattn.attention(x, x, x, [0, 5], window=(3, 0), backend="torch"), Tensor)
    assert_type(packattn.attention(x, x, x, layout, return_lse=True), tuple[Tensor, Tensor])
    assert_type(packattn.attention(x, x, x, x, return_lse=flag), Tensor | tuple[Tensor, Tensor])
    assert_type(packattn.reference_attention(x, x, x, layout, causal=False), Tensor)
    assert_type(packattn.reference_attention(x, x, x, x, return_lse=True), tuple[Tensor, Tensor])
    packattn.attention(x, x, x, layout, casual=True)  # type: ignore[call-overload]
