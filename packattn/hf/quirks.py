"""Models that would mix documents outside attention."""

from __future__ import annotations

import functools
import re
import warnings
import weakref
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any, NamedTuple

from torch import nn

from packattn.hf.batch import BatchDocuments
from packattn.hf.mixers import layers
from packattn.hf.refusals import refuse

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_HYBRID_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding", "mlp", "moe"}
_TOKEN_MIXERS = re.compile(
    r"Mamba|Rwkv|RWKV|Recurrent|DeltaNet|L(inear|ightning)Attention|ShortConv|LSTM|RepMixer"
)
_BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.GroupNorm)
_PAD = "Pad the batch, with one document in each row and only an attention_mask"
_CAPACITY = re.compile(r"expert_capacity|capacity_factor")


class _RowEffect(NamedTuple):
    """Something that a layer may compute over all its tokens."""

    description: str
    only_in_training: bool


# The models that passed `check_layers`.
_row_effects: weakref.WeakKeyDictionary[nn.Module, list[_RowEffect]] = weakref.WeakKeyDictionary()


def refuse_cross_attention(model: Any, arguments: Mapping[str, Any]) -> None:
    if model.config.is_encoder_decoder or arguments.get("encoder_hidden_states") is not None:
        raise refuse(model, "it has cross-attention, for which a batch gives no boundaries")


def check_layers(model: Any) -> None:
    """Refuses what mixes tokens and is neither attention nor a known mixer, packed or not."""
    if model in _row_effects:
        return
    mixers = layers.mixers_of(model).kinds
    modules = {name: x for name, x in layers.text_modules(model) if name not in mixers}
    for name, module in modules.items():
        if _mixes_tokens(name, module, mixers):
            raise refuse(
                model,
                f"{name or 'it'} ({type(module).__name__}) carries recurrent or convolution state "
                "between tokens, and is not one of transformers' causal layers",
            )
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if unknown := set(layer_types) - _ATTENTION_LAYERS - (_HYBRID_LAYERS if mixers else set()):
        raise refuse(model, f"its {', '.join(sorted(unknown))} layers are not plain attention")
    _row_effects[model] = [effect for x in modules.items() if (effect := _effect_of(*x))]


def _mixes_tokens(name: str, module: nn.Module, mixers: Collection[str]) -> bool:
    if isinstance(module, nn.Conv1d):
        return module.kernel_size[0] > 1
    if isinstance(module, nn.RNNBase) or any(map(layers.is_mixer_class, type(module).__mro__)):
        return True
    if not _TOKEN_MIXERS.search(type(module).__name__):
        return False
    if mixers and layers.is_stock(module):  # each of Mamba's classes has its name, the norm too
        return False
    return not any(mixer.startswith(f"{name}.".lstrip(".")) for mixer in mixers)


def _effect_of(name: str, module: nn.Module) -> _RowEffect | None:
    if isinstance(module, _BATCH_NORMS):
        only_in_training = bool(getattr(module, "track_running_stats", False))
        return _RowEffect(f"{name} normalises over more than one token", only_in_training)
    for key, value in vars(module).items():
        if _CAPACITY.search(key) and isinstance(value, (int, float)) and value > 0:
            return _RowEffect(f"{name}.{key} makes tokens compete for an expert", False)
    if vars(module).get("seq_aux"):  # DeepSeek's own code
        return _RowEffect(f"{name}.seq_aux takes a balancing loss for each row", True)
    return None


def row_effect(model: Any) -> str | None:
    """Describes something that the model now computes over a whole row."""
    check_layers(model)
    active = (x for x in _row_effects[model] if model.training or not x.only_in_training)
    return next((effect.description for effect in active), None)


def refuse_trigrams(model: Any) -> None:
    if getattr(model.config, "trigram_input", False):  # MobileBERT
        raise refuse(
            model,
            "trigram_input is a convolution over neighbouring tokens, which crosses from one "
            f"document into the next. {_PAD}",
        )


def check_packed(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    refuse_trigrams(model)
    if effect := row_effect(model):
        warnings.warn(
            f"{type(model).__name__}'s {effect}. Over a packed row, that mixes the documents and "
            "any padding. Turn it off, or pad the batch",
            stacklevel=2,
        )
    ids, mask_id = arguments.get("input_ids"), getattr(model.config, "mask_token_id", None)
    if getattr(model.config, "token_dropout", False) is not True or ids is None or mask_id is None:
        return
    alone = not documents.several_in_a_row(*shape) and documents.real_tokens(*shape).all()
    if not alone and (ids == mask_id).any():  # ESM
        raise refuse(
            model,
            "token_dropout scales a row by its share of mask tokens, not each document by its own. "
            + _PAD,
        )


def warn_if_unchecked(model: Any) -> None:
    """For a packed call. Only running a model can show every way in which it mixes tokens."""
    if not is_checked(model):
        warnings.warn(
            f"packattn has not been checked with models of type {model.config.model_type!r}. Run "
            "packattn.verify(model) once, to see that its documents stay apart",
            stacklevel=2,
        )


def is_checked(model: Any) -> bool:
    config = model.config.get_text_config()
    stock = type(config).__module__.startswith("transformers.")
    return stock and {config.model_type, model.config.model_type} <= _checked_model_types()


@functools.cache
def _checked_model_types() -> frozenset[str]:
    lines = resources.files("packattn.hf").joinpath("checked.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))
