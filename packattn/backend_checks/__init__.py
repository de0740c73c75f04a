"""Checks of a backend against dense attention, for the commands and the tests."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from packattn.backend_checks import accuracy, counting, full_gpu, isolation
from packattn.backend_checks.config import BackendConfig
from packattn.backends import gpu
from packattn.layout import Layout

__all__: list[str] = []

# Empty and single tokens, one either side of a tile, both size classes, and several key tiles.
LENGTHS = (1, 0, 17, 63, 65, 130, 290)
PADDING = 5
# The second is long enough for the backward that `deterministic=False` allows.
MIXED_LENGTHS = (37, 790, 130)


def checks_for(config: BackendConfig) -> dict[str, Callable[[], None]]:
    """By title. Each raises `Mismatch` if it finds a fault."""
    pack = config, Layout.from_lengths(LENGTHS), sum(LENGTHS) + PADDING
    checks: dict[str, Callable[[], None]] = {
        "output and gradients": partial(accuracy.check, *pack),
        "counting probe": partial(counting.check, *pack),
        "isolation": partial(isolation.check, *pack),
    }
    if config.backend != "torch" and gpu.driver.describe(config.device):
        checks |= {
            "sliding window": partial(counting.check, *pack, causal=False, window=(70, 20)),
            "a full GPU": partial(full_gpu.check, config, LENGTHS, deterministic=True),
            "deterministic=False": partial(
                full_gpu.check, config, MIXED_LENGTHS, deterministic=False
            ),
        }
    return checks
