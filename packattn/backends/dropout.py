"""The dropout mask: a pure function of the seed, the query, the head and the key.

Nothing is stored, and every backend draws the same mask from the same seed, whatever its tiles.
The hash is MurmurHash3's 32-bit finaliser (Austin Appleby, public domain). Rows and columns are
hashed once each, so an element costs one round, about a sixth of a Philox draw.
"""

import torch
from torch import Tensor

MIX_1 = 0x85EBCA6B
MIX_2 = 0xC2B2AE35
BITS = 24  # of each draw
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, so checkpointing repeats it and a CUDA graph's replays do not."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)


def drop_below(p: float) -> int:
    return round(p * (1 << BITS))


def keep_gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def kept(seed: Tensor, p: float, heads: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    """The keep mask. `tokens` count from the pack's start, and `keys` from the document's.

    In a tree, `keys` count from the pack's start too.
    """
    row = _mix((_mix(tokens ^ (seed & _WORD)) + heads) & _WORD)
    column = _mix(keys ^ (seed >> 32))
    return _mix(row ^ column) >> (32 - BITS) >= drop_below(p)


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MIX_1) & _WORD
    x = ((x ^ (x >> 13)) * MIX_2) & _WORD
    return x ^ (x >> 16)
