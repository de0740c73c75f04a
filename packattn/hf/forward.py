"""One call of a packattn model: read the batch, run the model, and check that attention ran.

Inner models come here too, because PEFT and TRL bypass the outer one. An inner model that is given
the outer one's tokens takes its documents, so a batch is read once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packattn import torch_private
from packattn.hf import batch, cache, model_call, quirks
from packattn.hf.batch import BatchDocuments, ModelArguments
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import refuse
from packattn.layout import Layout, segments_of

ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


@functools.partial(torch.compiler.disable, recursive=False)  # the model itself is still compiled
@torch_private.skip_frame
def run(
    model: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls `function`, which runs `model` and its hooks, with the batch's documents known."""
    undo: list[Callable[[], None]] = []
    try:
        args, kwargs = _begin(model, args, kwargs, undo)
        output = function(*args, **kwargs)
        _after_forward(model, args, output)
        return output
    finally:
        _end(undo)


@model_call.never_compiled
def _begin(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], undo: list[Callable[[], None]]
) -> ArgsAndKwargs:
    """Opens the call. The model's own hooks are outside it, so ours go between them and `forward`.

    A pre-hook may change the arguments, as FSDP's move them to the GPU. A forward hook may change
    the output, or run the model again on other documents.
    """
    call = model_call.begin(model, undo)
    if torch_private.has_forward_hooks(model):
        undo.append(model.register_forward_hook(_after_forward, prepend=True).remove)
    if not torch_private.has_forward_pre_hooks(model):
        return _before_forward(call, args, kwargs)
    undo.append(model.register_forward_pre_hook(_last_pre_hook, with_kwargs=True).remove)
    return args, kwargs


@model_call.never_compiled
def _end(undo: list[Callable[[], None]]) -> None:
    for step in undo:
        step()


@model_call.never_compiled
def _last_pre_hook(model: Any, args: tuple[Any, ...], kwargs: Any = None) -> ArgsAndKwargs | None:
    """Reads the batch once. Threads that share a model also run each other's copies of this hook.

    torch leaves out `kwargs` for a copy that another thread is adding or removing at that moment.
    """
    call = model_call.unfinished(model)
    if kwargs is None or call is None or call.arguments_read:
        return None
    return _before_forward(call, args, kwargs)


def _before_forward(
    call: ModelCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ArgsAndKwargs:
    """Fills in `call`, and returns the arguments that the model is to get."""
    model, outer = call.model, call.outer
    arguments = ModelArguments(model, args, kwargs)
    call.arguments_read = True
    quirks.refuse_cross_attention(model, arguments)
    if (tokens := arguments.tokens) is None:  # an image or audio tower
        return args, kwargs
    quirks.check_layers(model)
    if tokens.ndim != (3 if arguments.get("input_ids") is None else 2):
        raise refuse(model, "its input must be input_ids of [rows, length], or their embeddings")

    call.shape = _, length = tokens.shape[0], tokens.shape[1]
    if outer is not None and outer.shape is not None and outer.covers(model.config):
        if outer.shape == call.shape:
            call.documents = outer.documents
            return args, kwargs
        if outer.documents is not None and outer.documents.packed:
            raise refuse(outer.model, "it adds or removes tokens, which moves the boundaries")
    if cache.supplies_keys(arguments):
        cache.refuse_packed(model, arguments, length)
        return args, kwargs
    if batch.is_prepared_mask(arguments.get("attention_mask")):
        raise refuse(
            model,
            "a prepared attention_mask may hold any pattern. Give a [rows, length] mask, "
            "position_ids, cu_seq_lens_q or a layout",
        )

    call.documents = documents = batch.find_documents(arguments, call.shape, tokens.device)
    if documents.packed:
        quirks.check_packed(model, length)
        _refuse_labels_on_shared_prefixes(model, arguments, documents)
    changes = _as_if_alone(model, arguments, documents, call.shape)
    return arguments.replace(changes, without="layout")


@model_call.never_compiled
def _after_forward(model: Any, args: tuple[Any, ...], output: Any) -> None:
    """Finishes the call, unless a copy of this hook already has."""
    if (call := model_call.unfinished(model)) is None:
        return
    call.finished = True
    if not call.arguments_read:
        raise refuse(call.model, "its forward pre-hooks were skipped, so its batch was not read")
    if call.shape is not None and not call.reached_attention():
        raise refuse(call.model, "it never calls transformers' attention interface")
    if call.documents is not None and call.documents.packed:
        cache.mark_packed(output)


def _refuse_labels_on_shared_prefixes(
    model: Any, arguments: ModelArguments, documents: BatchDocuments
) -> None:
    layout = documents.layout
    shared = isinstance(layout, Layout) and segments_of(layout).prefixes is not None
    if shared and arguments.get("labels") is not None:
        raise refuse(
            model,
            "its loss has each token predict the next, which is wrong for shared prefixes. "
            "Take the loss from the logits, with layout.target_indices()",
        )


def _as_if_alone(
    model: Any, arguments: ModelArguments, documents: BatchDocuments, shape: tuple[int, int]
) -> dict[str, Tensor]:
    """The arguments to replace, so that each document gets the inputs that it would get alone."""
    changes: dict[str, Tensor] = {}
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if documents.packed:
        if positions is None:
            positions = changes["position_ids"] = documents.position_ids(*shape)
        if mask is not None and mask.dtype != torch.bool:
            changes["attention_mask"] = (mask != 0).to(mask.dtype)  # it may hold segment ids

    # A flattening collator gives no mask and no cache, also for a batch of one document.
    collated = documents.packed or (mask is None and cache.find(arguments) is None)
    if collated and positions is not None and (first := quirks.first_position(model)):
        # Collators count from 0. Positions that already count from `first` are left as they are.
        second_tokens = documents.position_ids(*shape).to(positions.device) == 1
        from_zero = (second_tokens & (positions == 1)).any() | (positions == 0).all()
        changes["position_ids"] = positions + from_zero * first
    return changes
