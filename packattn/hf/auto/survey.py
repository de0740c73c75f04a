"""What a backbone's layers are. They are read at each call, since trainers add adapters and noise,
and turn dropout off, at any time.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from packattn import torch_private
from packattn.hf import adapters
from packattn.hf.mixers import layers

NEFTUNE = "neftune_noise_alpha"  # set on the embeddings

_RATE = re.compile("drop|jitter|noise")
_PEFT_METHOD = re.compile(r"peft\.tuners\.(\w+)\.")
_MEAN_OVER_BATCH = {"lily": "Lily", "shadow": "Shadow"}


class Survey(NamedTuple):
    causal: bool
    random: bool  # two equal rows would get different results
    by_row: str | None  # why an adapter needs the rows
    unchecked: set[str]  # PEFT's methods that are newer than packattn


class _Kind(NamedTuple):
    """What is the same for all the modules of a class."""

    rates: tuple[str, ...]  # the attributes that make it random in training, unless they are 0
    attends: bool
    peft_method: str | None


_kinds: dict[type, _Kind] = {}


def of(model: Any, arguments: Mapping[str, Any]) -> Survey:
    text_config = model.config.get_text_config()
    directions, unchecked = {True} if layers.mixers_of(model).kinds else set(), set()
    random, by_row = False, None
    for module in model.modules():
        rates, attends, method = _kinds.get(type(module)) or _learn(module)
        own = vars(module)
        if module.training and (NEFTUNE in own or (rates and any(map(own.get, rates)))):
            random = True
        if attends and type(own.get("config", text_config)) is type(text_config):  # not a tower's
            directions.add(bool(module.is_causal))
        if method is not None:
            by_row = by_row or _why_by_row(module, method)
            if not adapters.is_checked(method):
                unchecked.add(method)
    demanded = arguments.get("is_causal", getattr(text_config, "is_causal", None))
    return Survey(directions == {True} and demanded is not False, random, by_row, unchecked)


def _learn(module: nn.Module) -> _Kind:
    numbers = [name for name, x in vars(module).items() if type(x) in (int, float)]
    is_random = _RATE.search(type(module).__name__.lower())
    rates = [name for name in numbers if _RATE.search(name) or (is_random and name == "p")]
    method = _PEFT_METHOD.match(type(module).__module__)
    kind = _Kind(tuple(rates), hasattr(module, "is_causal"), method[1] if method else None)
    _kinds[type(module)] = kind
    return kind


def _why_by_row(layer: nn.Module, method: str) -> str | None:
    if method in _MEAN_OVER_BATCH:
        return f"PEFT's {_MEAN_OVER_BATCH[method]} works on whole rows, padding included"
    if torch_private.has_own_forward_pre_hooks(layer):  # how PEFT gives a layer such inputs
        return (
            "its PEFT layers have forward pre-hooks, which may give them an input for each row, as "
            "adapter_names, aLoRA, Poly and X-LoRA do"
        )
    variants = vars(layer).get("lora_variant")
    if variants and any("Velora" in type(variant).__name__ for variant in variants.values()):
        return "PEFT's VeLoRA takes a mean over all the batch's tokens, padding included"
    return None
