"""Models that would mix documents, or misplace them, whatever their attention does."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator
from importlib import resources
from typing import Any

from torch import nn

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_MIXERS = re.compile(
    r"Mamba|Rwkv|RWKV|Recurrent|DeltaNet|L(inear|ightning)Attention|ShortConv|LSTM"
)
_ROW_HEADS = re.compile(
    r"For(SequenceClassification|MultipleChoice|QuestionAnswering|NextSentencePrediction)"
    r"|DoubleHeads"
)


class UnsupportedError(ValueError):
    """The model, or this call to it, needs something that packattn cannot honour."""


def refuse(who: object, reason: str) -> UnsupportedError:
    name = who if isinstance(who, str) else type(who).__name__
    return UnsupportedError(f'{name} cannot run with attn_implementation="packattn": {reason}')


def check_structure(model: Any) -> None:
    """Runs once for a model, packed or not, so that it fails at the first step."""
    config = model.config.get_text_config()
    for name, module in _own_modules(model, ""):
        wide = isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1
        if wide or isinstance(module, nn.RNNBase) or _MIXERS.search(type(module).__name__):
            raise refuse(
                model,
                f"{name or 'it'} ({type(module).__name__}) carries recurrent or convolution state "
                "from one document into the next",
            )
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise refuse(model, f"its {', '.join(sorted(others))} layers are not plain attention")


def check_packed(model: Any, length: int) -> None:
    """What is wrong only when a row of this length holds several documents."""
    config = model.config.get_text_config()
    if _ROW_HEADS.search(type(model).__name__):
        raise refuse(
            model,
            "its head gives one result for a row, and this row holds several documents. Call the "
            "base model, and take a value for each document with packattn.packing.pool",
        )
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        raise refuse(
            model,
            "it scales queries by their place in the row, not in the document. Keep rows under "
            f"{config.floor_scale} tokens",
        )


def warn_if_unchecked(model: Any) -> None:
    """Structure cannot show every way of mixing tokens, so a model that is new to us is named."""
    config = model.config.get_text_config()
    if config.model_type not in _checked() or not type(config).__module__.startswith(
        "transformers."
    ):
        warnings.warn(
            f"packattn has not been checked with models of type {config.model_type!r}. Run "
            "packattn.verify(model) once, to see that its documents stay apart",
            stacklevel=2,
        )


@functools.cache
def _checked() -> frozenset[str]:
    lines = resources.files("packattn.hf").joinpath("checked.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def _own_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Leaves out image and audio towers, whose convolutions never see the packed row."""
    yield name, module
    for key, child in module.named_children():
        if getattr(child, "main_input_name", "input_ids") == "input_ids":
            yield from _own_modules(child, f"{name}.{key}".lstrip("."))
