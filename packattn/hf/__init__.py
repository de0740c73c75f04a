"""Importing this makes `attn_implementation="packattn"` work in transformers.

registration.py          everything that the import changes in transformers
implementations.py       the names of the attention, which carry `backend` and `deterministic`
forward.py               what runs before and after one call of a packattn model
model_call.py            the record of that call, which the mask and attention functions read
batch.py                 finds the documents in the call's arguments
nesting.py               whether an inner model has the outer one's documents
callers.py               the wrappers and heads around a model, read from the stack
outputs.py               reads and changes a model's output
masks.py                 the mask function: hands each layer the documents, in place of a mask
attention.py             the attention function
refusals.py              the error for what packattn cannot run correctly

heads.py                 heads, their labels and their outputs
positions.py             positions, and RoPE that goes by the longest document
grids.py                 the positions of an image's tokens, on several axes
spans.py                 bidirectional spans, as trees
aux_loss.py              keeps padding out of a load-balancing loss
adapters.py              PEFT's methods
cache.py                 when a KV cache may be used
quirks.py                what would mix documents outside attention, and is refused
checked.txt              the model types that the sweep found right

mixers/                  the recurrent and convolution layers of hybrid models
auto/                    `auto_pack`

trainer.py               `PackedTrainer`
trainer_arguments.py     which of `Trainer`'s arguments it honours, refuses or warns of
trainer_data.py          its data sets' columns and lengths
trainer_text.py          their text and chats
trainer_stream.py        its loader for an iterable data set
trainer_eval.py          evaluation with no padding
trainer_images.py        what images add to its data
trainer_loss.py          one batch's part of a step's loss
trainer_liger.py         weights in Liger's fused loss
trainer_noise.py         NEFTune, by document
trainer_resume.py        the sampler's place in a checkpoint

transformers_private.py  the private details of transformers that the others depend on
peft_private.py          the same for PEFT
hooks.py                 two names that old pickles refer to
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

try:
    from transformers import AttentionInterface  # noqa: F401
except ImportError as error:
    raise ImportError(
        "packattn.hf needs transformers 5.17 or later: install it, or the `hf` extra"
    ) from error

from packattn.hf import registration
from packattn.hf.auto.handle import AutoPackHandle, auto_pack
from packattn.hf.auto.state import AutoPackStats
from packattn.hf.implementations import implementation
from packattn.hf.refusals import UnsupportedError

if TYPE_CHECKING:
    from packattn.hf.trainer import PackedTrainer

__all__ = [
    "AutoPackHandle",
    "AutoPackStats",
    "PackedTrainer",
    "UnsupportedError",
    "auto_pack",
    "implementation",
]

registration.register()


def __getattr__(name: str) -> Any:
    if name == "PackedTrainer":  # importing `Trainer` takes seconds
        from packattn.hf.trainer import PackedTrainer

        return PackedTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
