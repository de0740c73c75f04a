"""A pack that fills the GPU several times over, checked with the reference of a small one.

On a small pack no thread block of a persistent kernel takes a second work tile, so nothing shows
whether its pipeline and barriers carry over from one to the next. Here a small pack is repeated,
and each copy must give what the pack gives alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from packattn.backend_checks import accuracy, isolation
from packattn.backend_checks.config import BackendConfig, Results
from packattn.backends import gpu
from packattn.layout import Layout

WORK_TILES_PER_SM = 8
_MAX_TILE_TOKENS = 128


def check(config: BackendConfig, lengths: Sequence[int], deterministic: bool) -> None:
    """If `deterministic`, the copies must match bit for bit. Otherwise each must be accurate."""
    target = gpu.driver.describe(config.device)
    assert target is not None
    tiles = config.kv_heads * sum(-(-length // _MAX_TILE_TOKENS) for length in lengths)
    copies = -(-WORK_TILES_PER_SM * target.multiprocessors // tiles)

    inputs, layout = config.inputs(sum(lengths)), Layout.from_lengths(lengths)
    repeated = inputs.map(lambda x: x.repeat(copies, 1, 1))
    results = config.run(
        repeated, Layout.from_lengths([*lengths] * copies), deterministic=deterministic
    )
    by_copy = {name: _by_copy(name, x, copies) for name, x in results.items()}
    if deterministic:
        alone = config.run(inputs, layout)
        accuracy.compare(alone, inputs, layout)
        expected = {name: x.expand_as(by_copy[name]) for name, x in alone.items()}
        isolation.require_same_bits(by_copy, expected, "in a pack that fills the GPU")
    else:
        for extreme in torch.amin, torch.amax:  # both keep a NaN
            worst: Results = {name: extreme(x, 0) for name, x in by_copy.items()}
            accuracy.compare(worst, inputs, layout)


def _by_copy(name: str, x: Tensor, copies: int) -> Tensor:
    token_axis = int(name == "lse")
    return torch.unflatten(x, token_axis, (copies, -1)).movedim(token_axis, 0)
