"""PEFT's methods: those that treat each token by itself, and those that go by the row."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from packattn.hf import batch, peft_private
from packattn.hf.batch import BatchDocuments, ModelArguments
from packattn.hf.refusals import refuse
from packattn.packing.examples import IGNORE

_PER_TOKEN = frozenset(
    {
        *("ADALORA", "ADAMSS", "ADAPTION_PROMPT", "BEFT", "BOFT", "C3A", "DEFT", "DELORA"),
        *("FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA"),
        *("LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT", "POLY", "PSOFT", "PVERA"),
        *("RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA"),
        *("VBLORA", "VERA", "WAVEFT", "XLORA"),
    }
)
_REMEDY = "Pad the batch, with one document in each row and only an attention_mask, or use LoRA"


def refuse_packed_prompts(model: Any, arguments: ModelArguments) -> None:
    """Prompt learning changes or drops the boundaries, so they are read as PEFT was given them."""
    if (call := peft_private.wrapper_call(model)) is None:
        return
    config = call.wrapper.active_peft_config
    if not config.is_prompt_learning or not getattr(call.wrapper, "has_active_enabled_adapter", 1):
        return
    reason = f"PEFT's {_name_of(config)} puts its virtual tokens before a row, not each document"
    if batch.is_packed(arguments if call.arguments is None else call.arguments):
        raise refuse(model, f"{reason}. {_REMEDY}")
    if call.arguments is None and call.had_positions:
        warnings.warn(
            f"{reason}, and drops position_ids. Call model(...), not model.forward(...), so that "
            "packattn can check that no row is packed",
            stacklevel=2,
        )


def check_packed(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """For the methods that put layers in the model. Those leave their configs on it."""
    configs = getattr(model, "peft_config", None)
    for config in configs.values() if isinstance(configs, Mapping) else ():
        name = _name_of(config)
        if reason := _why_by_row(config):
            if documents.several_in_a_row(*shape):
                raise refuse(model, f"PEFT's {reason}. {_REMEDY}")
        elif name == "SHADOW":
            _check_shadow(model, arguments, documents, shape)
        elif name not in _PER_TOKEN:
            warnings.warn(
                f"packattn has not been checked with PEFT's {name}. Run packattn.verify(model) "
                "once, to see that its documents stay apart",
                stacklevel=2,
            )
        elif getattr(config, "velora_config", None) and model.training:
            warnings.warn(
                "PEFT's VeLoRA projects its gradients onto a mean over all the batch's tokens, "
                "padding included, so they differ from those of each document alone",
                stacklevel=2,
            )


def is_checked(method: str) -> bool:
    """`method` is the name of its package in `peft.tuners`."""
    return method.upper() in _PER_TOKEN


def _why_by_row(config: Any) -> str | None:
    if getattr(config, "alora_invocation_tokens", None):
        return "aLoRA starts at the last invocation in a row, not in each document"
    if _name_of(config) == "LILY":
        return "LILY mixes its experts by a mean over all tokens"
    if getattr(config, "shadow_model", "mirror") != "mirror":
        return "SHADOW loads its second model with another attention, which sees whole rows"
    return None


def _check_shadow(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """Its second model gets only the mask and the positions, and its loss the labels as given."""
    own, given = documents.position_ids(*shape), arguments.get("position_ids")
    plain = not (documents.is_tree or documents.is_split)
    if given is None or not plain or ((given != own) & documents.real_tokens(*shape)).any():
        raise refuse(
            model,
            "PEFT's SHADOW shows its second model only position_ids. Give positions that start at "
            "0 in each document",
        )
    if (labels := arguments.get("labels")) is not None and (
        labels.shape == shape and ((own == 0) & (labels != IGNORE))[:, 1:].any()
    ):
        raise refuse(
            model,
            "PEFT's SHADOW has a loss of its own, in which a document would predict the next. Set "
            f"each document's first label to {IGNORE}",
        )


def _name_of(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))
