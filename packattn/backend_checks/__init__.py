"""Checks of a backend against the dense reference, for the commands and the tests."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from packattn.backend_checks import accuracy, counting, full_gpu, isolation
from packattn.backend_checks.config import BackendConfig
from packattn.backends import gpu
from packattn.layout import Layout

__all__: list[str] = []

# Documents of 0 and 1 tokens, of one less and one more than a tile, and of several KV tiles. The
# kernels take separate paths for short and long documents, and these reach both.
LENGTHS = (1, 0, 17, 63, 65, 130, 290)
PADDING = 5
# The middle one is long enough for `deterministic=False` to choose the non-deterministic backward.
MIXED_LENGTHS = (37, 790, 130)
# The length, parent and kind of each segment. The second root's subtree has its key tiles split.
TREES = (
    (65, -1, True), (17, 0, False), (0, 1, False), (63, 2, False), (1, 1, False), (130, 0, True),
    (70, -1, False), *[(130, 6, False)] * 8,
)  # fmt: skip


def checks_for(config: BackendConfig) -> dict[str, Callable[[], None]]:
    """The checks by title. Each raises `Mismatch` if it finds a fault."""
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
    if config.backend == "cuda":  # each runs code that the others do not reach
        sinks = torch.linspace(-2, 2, config.heads, device=config.device)
        odd = config._replace(heads=7, kv_heads=1)
        checks |= {
            "softcap and sinks": partial(accuracy.check, *pack, softcap=2.0, sinks=sinks),
            "isolation, group 7": partial(isolation.check, odd, *pack[1:]),
            "counting, group 7": partial(counting.check, odd, *pack[1:]),
        }
    return checks


def tree_checks_for(config: BackendConfig) -> dict[str, Callable[[], None]]:
    """They have kernels of their own, so a search among tiles does without them."""
    lengths, parents, bidirectional = zip(*TREES, strict=True)
    layout = Layout.from_tree(lengths, parents, bidirectional=bidirectional)
    pack = config, layout, sum(lengths) + PADDING
    return {
        "trees": partial(accuracy.check, *pack),
        "trees, counting": partial(counting.check, *pack, window=(140, 20)),
    }
