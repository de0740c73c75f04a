"""One call of a mixer on a packed batch.

Each document gets a row of its own, in a batch of documents of like length. Or, if the mixer's
kernels take boundaries, all get one row. The mixer's own code runs in both cases.

As `registration` does for models, this overrides the method that `mixer(...)` ends in. That is
outside any `forward` that another library has set on the module.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled

from packattn import torch_private
from packattn.hf import batch, cache, model_call
from packattn.hf.batch import BatchDocuments, ModelArguments
from packattn.hf.implementations import uses_packattn
from packattn.hf.masks import PackedMask
from packattn.hf.mixers import batches, kernels, layers
from packattn.hf.mixers.batches import MixerBatches
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import refuse

_CONFIG = "_packattn_config"  # on each mixer: the config whose attention it follows
_MASKS = "attention_mask", "conv_mask"
_PAIRS = ("relative_distance",)  # [length, length], and the same for every row
_FORMS = {
    "end_to_end": batches.end_to_end,
    "by_length": batches.by_length,
    "padded": batches.padded,
}


def prepare(model: Any, arguments: Mapping[str, Any], documents: BatchDocuments) -> dict[str, Any]:
    """For a packed call of any model. Returns the arguments to replace."""
    mixers = layers.mixers_of(model)
    if not mixers.kinds:
        return {}
    if documents.is_split:
        raise refuse(model, "its recurrent layers need whole documents, and this pack is split")
    if (mixers.are_all or mixers.include_attention) and documents.has_bidirectional_segments():
        raise refuse(model, "all its layers are causal, so a segment cannot be bidirectional")
    if cache.is_given(model, arguments):
        raise refuse(model, "a cache holds one recurrent state for a row, not for each document")
    if arguments.get("use_cache"):
        warnings.warn(
            f"{type(model).__name__} returns no cache for a packed batch, since one holds a single "
            "recurrent state for a row",
            stacklevel=2,
        )
    config = model.config.get_text_config()
    for name, module in layers.text_modules(model):  # each time, as a layer may have been replaced
        if layers.is_mixer(module):
            if torch_private.is_compiled_in_place(module):
                raise refuse(model, f"{name} is compiled by itself. Compile the layer around it")
            vars(module)[_CONFIG] = config
            if getattr(kind := layers.kind_of(module), torch_private.MODULE_CALL) is not _call:
                setattr(kind, torch_private.MODULE_CALL, _call)
    return {"use_cache": False} if batch.accepts(model.__class__, "use_cache") else {}


@torch_private.skip_frame
def _call(mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    config = getattr(mixer, _CONFIG, None)
    if config is None or not uses_packattn(config):
        return _call_unchanged(mixer, *args, **kwargs)
    return _run(mixer, args, kwargs)


_call_unchanged = getattr(nn.Module, torch_private.MODULE_CALL)


@model_call.never_compiled  # the shapes are new in each batch
def _run(mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = model_call.current()
    if call is None or call.documents is None or not call.documents.packed:
        return _call_unchanged(mixer, *args, **kwargs)
    model_call.reopen_for_recomputation(call)
    model_call.note_mixer()
    kind, arguments = layers.kind_of(mixer), ModelArguments(mixer, args, kwargs)
    hidden = arguments[batch.parameter_names(kind)[0]]
    if tuple(hidden.shape[:2]) != call.shape:
        raise refuse(mixer, "it is given other tokens than those that the model was given")

    keywords = kernels.boundary_keywords(kind, hidden.device)
    if "forward" in vars(mixer) or getattr(call.model, "use_kernels", False):
        keywords = frozenset()  # other code runs than that which was read
    # Each call of a sharded layer gathers its weights, so every rank must make as many.
    form = "end_to_end" if keywords else "padded" if _is_sharded(mixer) else "by_length"
    plan = _batches_for(call, form, hidden.device)
    boundaries = {name: plan.seq_idx if name == "seq_idx" else plan.cu_seqlens for name in keywords}
    given = {name: _divide(name, x, plan, hidden.device) for name, x in arguments.items()}
    outputs = []
    for index in range(len(plan.shapes)):
        own = {name: parts[index] for name, parts in given.items()} | boundaries
        args, kwargs = arguments.replace(own, without={*batch.VARLEN_KEYWORDS} - keywords)
        outputs.append(_call_unchanged(mixer, *args, **kwargs))
    return _join(outputs, plan)


def _is_sharded(mixer: nn.Module) -> bool:
    """Whether it, or a part of it, is a unit of its own for FSDP or DeepSpeed ZeRO-3."""
    units = (type(x).__name__.startswith(("FSDP", "FullySharded")) for x in mixer.modules())
    return is_deepspeed_zero3_enabled() or any(units)


def _batches_for(call: ModelCall, form: str, device: torch.device) -> MixerBatches:
    """The layers of a call share them, and so does its recomputation."""
    assert call.documents is not None
    assert call.shape is not None
    if (plan := call.mixer_batches.get((form, device))) is None:
        # With no document it runs on one token of padding, so that its parameters get a gradient.
        paths = call.documents.paths() or [np.zeros(1, int)]
        plan = call.mixer_batches[form, device] = _FORMS[form](paths, call.shape, device)
    return plan


def _divide(name: str, value: Any, plan: MixerBatches, device: torch.device) -> Sequence[Any]:
    """An argument, as each batch is to get it."""
    rows, length = plan.places.shape
    if isinstance(value, PackedMask):
        if not value.causal:
            raise refuse(value.model_name, "its mask is not causal, though its layers are")
        return [_causal_mask(columns, value.window, device) for _, columns in plan.shapes]
    if name in (*_MASKS, *batch.VARLEN_KEYWORDS):  # the padding is now on the right
        return [None] * len(plan.shapes)
    if name in _PAIRS:
        return [value[:columns, :columns] for _, columns in plan.shapes]
    if isinstance(value, Tensor) and value.shape[:2] in ((rows, length), (1, length)):
        return plan.gather(value)
    if isinstance(value, tuple) and value:
        return list(zip(*(_divide(name, x, plan, device) for x in value), strict=True))
    return [value] * len(plan.shapes)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
    return mask if window is None else mask.triu(-window)


def _join(outputs: Sequence[Any], plan: MixerBatches) -> Any:
    """A final state is of no use without a cache, and becomes None."""
    if isinstance(outputs[0], tuple):
        return tuple(_join(parts, plan) for parts in zip(*outputs, strict=True))
    shapes = [tuple(x.shape[:2]) for x in outputs if isinstance(x, Tensor)]
    return plan.scatter(outputs) if shapes == plan.shapes else None


def attend_eagerly(
    mixer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """For a mixer that calls the attention interface. Its own file knows what its options mean."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    eager = inspect.unwrap(layers.kind_of(mixer).forward).__globals__["eager_attention_forward"]
    out: Tensor = eager(mixer, query, key, value, mask, **options)[0]
    return out
