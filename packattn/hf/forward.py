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
from packattn.hf import (
    adapters,
    aux_loss,
    batch,
    cache,
    callers,
    grids,
    heads,
    model_call,
    nesting,
    positions,
    quirks,
)
from packattn.hf.attention import DETERMINISTIC
from packattn.hf.batch import BatchDocuments, ModelArguments
from packattn.hf.mixers import call as mixer_call
from packattn.hf.mixers import layers
from packattn.hf.model_call import ModelCall
from packattn.hf.refusals import refuse

ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


@functools.partial(torch.compiler.disable, recursive=False)  # the model itself is still compiled
@torch_private.skip_frame
def run(
    model: Any,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    runs_hooks: bool = True,
) -> Any:
    """Calls `function`, which runs `model`, with the batch's documents known."""
    undo: list[Callable[[], None]] = []
    try:
        args, kwargs = _begin(model, args, kwargs, undo, runs_hooks)
        output = function(*args, **kwargs)
        return _after_forward(model, args, output)
    finally:
        end(undo)


@model_call.never_compiled
def _begin(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    undo: list[Callable[[], None]],
    runs_hooks: bool,
) -> ArgsAndKwargs:
    """Opens the call. The model's own hooks are outside it, so ours go between them and `forward`.

    A pre-hook may change the arguments, as FSDP's move them to the GPU. A forward hook may change
    the output, or run the model again on other documents.
    """
    call = model_call.begin(model, undo)
    if runs_hooks and torch_private.has_forward_hooks(model):
        undo.append(model.register_forward_hook(_after_forward, prepend=True).remove)
    if not (runs_hooks and torch_private.has_forward_pre_hooks(model)):
        return _before_forward(call, args, kwargs)
    undo.append(model.register_forward_pre_hook(_last_pre_hook, with_kwargs=True).remove)
    return args, kwargs


@model_call.never_compiled
def end(undo: list[Callable[[], None]]) -> None:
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
    arguments = ModelArguments(call.model, args, kwargs)
    call.arguments_read, call.has_labels = True, arguments.get("labels") is not None
    keep = arguments.get("logits_to_keep")
    call.keeps_some_logits = isinstance(keep, Tensor) or bool(keep)
    quirks.refuse_cross_attention(call.model, arguments)
    changes: dict[str, Any] = {}
    if _read_documents(call, arguments):
        changes |= _as_if_alone(call, arguments)
    if call.documents is not None and call.documents.packed:
        changes |= mixer_call.prepare(call.model, arguments, call.documents)
    call.boundaries = nesting.boundaries_in(arguments | changes)
    if call.outer is not None:
        call.deterministic = call.outer.deterministic
    renamed, read = read_deterministic(call, arguments)
    if call.documents is not None:
        read |= {"layout"} & arguments.extra_keywords
        if arguments.get("pixel_values") is not None and not heads.has_own_forward(call.model):
            read |= {*batch.VARLEN_KEYWORDS} & arguments.extra_keywords  # the tower would get them
    return arguments.replace(changes | renamed, without=read)


def read_deterministic(
    call: ModelCall, arguments: ModelArguments
) -> tuple[dict[str, Any], set[str]]:
    """The keywords to add and to remove. A `forward` that names the keyword has a use for it."""
    read = {"deterministic"} & arguments.extra_keywords
    if not read or (chosen := arguments["deterministic"]) is None:
        return {}, read
    if not isinstance(chosen, bool):
        raise TypeError(f"deterministic must be True or False, got {chosen!r}")
    call.deterministic = chosen
    return {DETERMINISTIC: chosen}, read


def _read_documents(call: ModelCall, arguments: ModelArguments) -> bool:
    """Sets the call's shape and documents. True if they came from these arguments."""
    model, outer = call.model, call.outer
    if (tokens := arguments.tokens) is None:  # an image or audio tower
        return False
    quirks.check_layers(model)
    call.shape = _, length = batch.shape_of(model, arguments)
    if outer is None:
        adapters.refuse_packed_prompts(model, arguments)
    elif outer.shape is not None and outer.covers(model.config):
        if outer.shape != call.shape:
            if outer.documents is not None and outer.documents.packed:
                raise refuse(outer.model, "it adds or removes tokens, which moves the boundaries")
        elif not nesting.has_own_boundaries(outer, arguments):
            _take_documents(call, outer, arguments)
            return False
    if cache.has_recurrent_state(model, arguments) or cache.supplies_keys(arguments):
        cache.refuse_packed(model, arguments, length)
        return False
    if batch.is_prepared_mask(arguments.get("attention_mask")):
        raise refuse(
            model,
            "a prepared attention_mask may hold any pattern. Give a [rows, length] mask, "
            "position_ids, cu_seq_lens_q or a layout",
        )
    call.documents = _find_documents(call, arguments, tokens.device)
    return True


def _find_documents(call: ModelCall, given: dict[str, Any], device: torch.device) -> BatchDocuments:
    assert call.shape is not None
    mixers = layers.mixers_of(call.model)
    if mixers.are_all:  # Mamba's head passes no boundaries on, and PEFT hides its call
        for _, arguments in callers.stock_heads(call.model):
            given = nesting.boundaries_in(arguments) | nesting.boundaries_in(given)
    documents = batch.find_documents(given, call.shape, device)
    if mixers.kinds and batch.gives_boundaries(given):  # a mixer may be unable to take them
        return documents._replace(packed=True)
    return documents


def _take_documents(call: ModelCall, outer: ModelCall, arguments: ModelArguments) -> None:
    """For an inner model that was given the outer one's tokens."""
    call.documents = documents = outer.documents
    if documents is None or call.shape is None:
        return
    model_call.reopen_for_recomputation(outer)
    if not documents.packed:
        return
    adapters.check_packed(call.model, arguments, documents, call.shape)
    if heads.has_own_forward(outer.model):
        grids.refuse_unplaced(call.model, arguments, documents, call.shape)
    if heads.inherits_row_head(outer.model):
        _check_unseen_heads(call.model, documents, call.shape)


def _as_if_alone(call: ModelCall, arguments: ModelArguments) -> dict[str, Tensor]:
    """The arguments to replace, so that each document gets what it would get alone."""
    model, documents, shape = call.model, call.documents, call.shape
    assert documents is not None
    assert shape is not None
    changes: dict[str, Tensor] = {}
    mask = arguments.get("attention_mask")
    # The model can read neither boundaries nor padding from anything but a mask.
    needs_mask = documents.packed or (documents.padded and arguments.get("seq_idx") is not None)
    if heads.is_for_rows(model) and needs_mask:
        heads.check_rows(model, arguments, documents, shape)
        changes["attention_mask"] = documents.real_tokens(*shape).long()
    elif heads.may_read_mask(model, arguments) and needs_mask:
        changes["attention_mask"] = documents.real_tokens(*shape).long()
    elif documents.packed and mask is not None and mask.dtype != torch.bool:
        changes["attention_mask"] = (mask != 0).to(mask.dtype)  # it may hold segment ids
    if documents.packed:
        quirks.warn_if_unchecked(model)
        heads.check_packed(model, arguments, documents, shape)
        positions.check_packed(model, arguments, documents, shape)
        quirks.check_packed(model, arguments, documents, shape)
        adapters.check_packed(model, arguments, documents, shape)
        changes |= heads.labels_as_if_alone(model, arguments, documents, shape)
        _check_unseen_heads(model, documents, shape)
    changes |= heads.choice_tokens(model, arguments, documents, shape)
    placed = grids.as_if_alone(model, arguments, documents, shape)
    changes |= placed or positions.as_if_alone(model, arguments, documents, shape)
    if not batch.accepts(model.__class__, "attention_mask"):
        changes.pop("attention_mask", None)
        aux_loss.warn_if_padding_counts(model, arguments, documents, shape)
    elif aux_loss.is_requested(model, arguments):
        call.counted_tokens = aux_loss.counted_tokens(model, arguments, documents, shape)
        changes["attention_mask"] = aux_loss.mask_for(call.counted_tokens)
    elif call.has_labels and needs_mask and not documents.is_split:
        call.counted_tokens = documents.real_tokens(*shape)
    return changes


def _check_unseen_heads(model: Any, documents: BatchDocuments, shape: tuple[int, int]) -> None:
    """For transformers' heads that a wrapper or a subclass has entered by `forward`."""
    for head, arguments in callers.stock_heads(model):
        if heads.is_for_rows(head) or heads.inherits_row_head(head):
            heads.check_rows(head, arguments, documents, shape)
        heads.check_packed(head, arguments, documents, shape)
        if not hasattr(model, "get_rope_index"):  # or else the images reach it, and it is checked
            grids.refuse_unplaced(head, arguments, documents, shape)
        adapters.check_packed(head, arguments, documents, shape)
        heads.labels_as_if_alone(head, arguments, documents, shape, replaceable=False)
        aux_loss.warn_if_padding_counts(head, arguments, documents, shape)


def finish(call: ModelCall) -> None:
    call.finished = True
    if not call.arguments_read:
        raise refuse(call.model, "its forward pre-hooks were skipped, so its batch was not read")
    if call.shape is None:
        return
    mixers = layers.mixers_of(call.model)
    if not call.reached_attention() and not mixers.are_all:
        raise refuse(call.model, "it never calls transformers' attention interface")
    packed = call.documents is not None and call.documents.packed
    if packed and mixers.kinds and not call.mixed:
        raise refuse(
            call.model,
            "its recurrent or convolution layers were run around packattn, by their forward",
        )


@model_call.never_compiled
def _after_forward(model: Any, args: tuple[Any, ...], output: Any) -> Any:
    """Finishes the call, unless a copy of this hook already has. Returns the output."""
    if (call := model_call.unfinished(model)) is None:
        return output
    finish(call)
    if call.shape is not None and call.documents is not None and call.documents.packed:
        cache.mark_packed(output)
        if call.outer is None or not heads.reads_only_tokens(call.outer.model):
            output = heads.check_output(
                model,
                output,
                call.documents,
                call.shape,
                has_loss=call.has_labels,
                keeps_some_logits=call.keeps_some_logits,
            )
    if call.shape is not None and call.documents is not None:
        output = heads.hide_pooled_padding(model, output, call.documents, call.shape)
    if call.counted_tokens is not None:
        output = aux_loss.zero_if_empty(output, call.counted_tokens)
    return output
