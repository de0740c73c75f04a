"""Importing this makes `attn_implementation="packattn"` work in transformers.

hooks.py       see each forward's arguments, which neither registry does
boundaries.py  turns those arguments into one `Layout`
masks.py       the mask function: hands that layout to every layer, in place of a mask
attention.py   the attention function
refusals.py    models that would mix documents whatever attention does
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError(
        "packattn.hf needs transformers 5.17 or later: install it, or the `hf` extra"
    ) from error

from packattn.hf import attention, hooks, masks
from packattn.hf.refusals import UnsupportedError

if TYPE_CHECKING:
    from packattn.hf.trainer import PackedTrainer

__all__ = ["PackedTrainer", "UnsupportedError"]

AttentionInterface.register(hooks.NAME, attention.attend)
AttentionMaskInterface.register(hooks.NAME, masks.make_mask)
hooks.install()


def __getattr__(name: str) -> Any:
    if name == "PackedTrainer":  # importing `Trainer` takes seconds
        from packattn.hf.trainer import PackedTrainer

        return PackedTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
