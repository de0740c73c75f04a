"""Models that would mix documents, or misplace them, outside attention."""

from __future__ import annotations

import functools
import re
import warnings
import weakref
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from torch import nn

from packattn.hf.batch import parameter_names
from packattn.hf.refusals import refuse

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_TOKEN_MIXERS = re.compile(
    r"Mamba|Rwkv|RWKV|Recurrent|DeltaNet|L(inear|ightning)Attention|ShortConv|LSTM"
)
_ROW_HEADS = re.compile(
    r"For(SequenceClassification|MultipleChoice|QuestionAnswering|NextSentencePrediction)"
    r"|DoubleHeads"
)

_passed_check_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def refuse_cross_attention(model: Any, arguments: Mapping[str, Any]) -> None:
    if model.config.is_encoder_decoder or arguments.get("encoder_hidden_states") is not None:
        raise refuse(model, "it has cross-attention, for which a batch gives no boundaries")


def check_layers(model: Any) -> None:
    """Refuses layers that mix tokens outside attention, at the first call, packed or not."""
    if model in _passed_check_layers:
        return
    for name, module in _text_modules(model, ""):
        wide = isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1
        if wide or isinstance(module, nn.RNNBase) or _TOKEN_MIXERS.search(type(module).__name__):
            raise refuse(
                model,
                f"{name or 'it'} ({type(module).__name__}) carries recurrent or convolution state "
                "from one document into the next",
            )
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - _ATTENTION_LAYERS:
        raise refuse(model, f"its {', '.join(sorted(others))} layers are not plain attention")
    _passed_check_layers.add(model)


def check_packed(model: Any, length: int) -> None:
    """Refuses what is wrong only when a row of this length holds several documents."""
    config = model.config.get_text_config()
    if _ROW_HEADS.search(type(model).__name__):
        raise refuse(
            model,
            "its head gives one result for a row, and this row holds several documents. Call the "
            "base model, and take a value for each document with packattn.packing.pool",
        )
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        raise refuse(  # Llama 4
            model,
            "it scales queries by their place in the row, not in the document. Keep rows under "
            f"{config.floor_scale} tokens",
        )
    _warn_if_unchecked(config)
    if "position_ids" not in parameter_names(model.__class__):
        raise refuse(model, "it takes no position_ids, so positions cannot restart")


def first_position(model: Any) -> int:
    """The position id of a document's first token. RoBERTa's family starts after the padding id."""
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_inputs_embeds"):
        return int(embeddings.padding_idx) + 1
    return 0


def _warn_if_unchecked(config: Any) -> None:
    """The checks here cannot see every way of mixing tokens. Only running the model can."""
    stock = type(config).__module__.startswith("transformers.")
    if not stock or config.model_type not in _checked_model_types():
        warnings.warn(
            f"packattn has not been checked with models of type {config.model_type!r}. Run "
            "packattn.verify(model) once, to see that its documents stay apart",
            stacklevel=2,
        )


@functools.cache
def _checked_model_types() -> frozenset[str]:
    lines = resources.files("packattn.hf").joinpath("checked.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def _text_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` without image and audio towers, whose convolutions never see the pack."""
    yield name, module
    for key, child in module.named_children():
        if getattr(child, "main_input_name", "input_ids") == "input_ids":
            yield from _text_modules(child, f"{name}.{key}".lstrip("."))
